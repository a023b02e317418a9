//! The process under watch is the test itself. No code runs, so its mappings are only said to be executable.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use memmap2::MmapMut;

use super::*;

/// Held by the test that patches this program, and by those that need it to stay as it is.
static PROGRAM: Mutex<()> = Mutex::new(());

fn read(address: Address, buffer: &mut [u8]) -> usize {
    File::open("/proc/self/mem").unwrap().read_at(buffer, address.0).unwrap_or(0)
}

fn own_code() -> Vec<Region> {
    let regions = Region::all_executable(std::process::id()).into_iter();
    regions.filter(|region| region.backing != Backing::Anonymous).collect()
}

fn watching(regions: &[Region]) -> Code {
    let mut code = Code::new(std::process::id());
    code.refresh(regions, &mut read);
    code
}

/// Returns two pages of ones.
fn anonymous(writable: bool) -> (MmapMut, [Region; 1], Address) {
    let mut memory = MmapMut::map_anon(2 * page_size() as usize).unwrap();
    memory.fill(1);
    let start = Address(memory.as_ptr() as u64);
    let range = start..start + memory.len() as u64;
    (memory, [Region { range, writable, executable: true, shared: false, backing: Backing::Anonymous }], start)
}

fn is_changed(space: &AddressSpace, address: Address) -> bool {
    matches!(space.mapping(address), Some(Mapping { content: Content::Changed, .. }))
}

fn here() -> Address {
    Address(here as *const () as u64)
}

#[test]
fn files_and_the_vdso_are_modules_and_an_idle_run_keeps_the_version() {
    let _program = PROGRAM.lock();
    let regions = own_code();
    let mut code = watching(&regions);
    let space = code.now();
    assert!(space.function(here()).unwrap().name().contains("tests::here"));
    assert!(space.modules().iter().any(|module| module.image.path == Path::new("[vdso]")));
    assert!(Arc::ptr_eq(&code.end_run(&regions, &mut read), &space));
    assert!(Arc::ptr_eq(&code.now(), &space));
}

#[test]
fn a_file_mapped_and_unmapped_within_a_run_is_known() {
    let mut code = watching(&[]);
    for region in own_code() {
        code.mapped(region);
    }
    let mut bytes = [0; 4];
    read(here(), &mut bytes);
    assert_eq!(code.end_run(&[], &mut read).word(here()), Some(u32::from_le_bytes(bytes)));
    assert_eq!(code.now().word(here()), None);
}

#[test]
fn a_range_that_two_files_held_in_one_run_has_changed() {
    let regions = own_code();
    let mut code = watching(&regions);
    let program = regions.iter().find(|region| region.range.contains(&here())).unwrap();
    code.mapped(Region {
        range: program.range.start + page_size()..program.range.end + page_size(),
        ..program.clone()
    });
    let run = code.end_run(&regions, &mut read);
    assert!(is_changed(&run, program.range.end - 2 * page_size()));
}

#[test]
fn a_file_that_is_not_the_one_mapped_is_missing() {
    let mut code = watching(&[]);
    let backing = Backing::File { path: std::env::current_exe().unwrap(), inode: u64::MAX, offset: 0 };
    let range = Address(0x1000)..Address(0x2000);
    code.mapped(Region { range, writable: false, executable: true, shared: false, backing });
    assert!(matches!(code.end_run(&[], &mut read).mapping(Address(0x1000)).unwrap().content, Content::Missing(_)));
}

#[test]
fn a_page_written_during_a_run_has_changed_for_that_run_alone() {
    let (mut memory, regions, start) = anonymous(true);
    let mut code = watching(&regions);
    memory[0] = 2;
    let run = code.end_run(&regions, &mut read);
    assert!(is_changed(&run, start));
    assert_eq!(run.word(start + page_size()), Some(0x0101_0101));
    assert_eq!(code.end_run(&regions, &mut read).word(start), Some(0x0101_0102));
}

#[test]
fn a_write_between_runs_makes_a_version_and_no_gap() {
    let (mut memory, regions, start) = anonymous(false);
    let mut code = watching(&regions);
    let before = code.now();
    memory[0] = 2;
    code.refresh(&regions, &mut read);
    assert_eq!(code.end_run(&regions, &mut read).word(start), Some(0x0101_0102));
    assert_eq!(before.word(start), Some(0x0101_0101));
}

#[test]
fn writable_code_must_be_seen_at_both_ends_of_a_run() {
    let (_memory, regions, start) = anonymous(true);
    let mut code = watching(&[]);
    assert!(is_changed(&code.end_run(&regions, &mut read), start));
    assert!(is_changed(&code.end_run(&[], &mut read), start));
}

#[test]
fn generated_code_is_known_if_it_was_sealed_once() {
    let (_memory, regions, start) = anonymous(false);
    for (seals, lost, expected) in [(1, false, Some(0x0101_0101)), (2, false, None), (1, true, None)] {
        let mut code = watching(&[]);
        for _ in 0..seals {
            code.mapped(regions[0].clone());
        }
        if lost {
            code.mappings_lost();
        }
        assert_eq!(code.end_run(&regions, &mut read).word(start), expected);
    }
}

#[test]
fn a_patch_to_a_file_is_overlaid() {
    static PATCHED: [u8; 4] = *b"old!";
    let _program = PROGRAM.lock();
    let address = Address(PATCHED.as_ptr() as u64);
    let regions = own_code();
    let mut code = watching(&regions);
    File::options().write(true).open("/proc/self/mem").unwrap().write_all_at(b"new!", address.0).unwrap();
    assert!(is_changed(&code.end_run(&regions, &mut read), address));
    assert!(code.now().bytes_at(address).starts_with(b"new!"));
    assert!(code.now().module(address).is_some());
}
