//! Keeps the code of KVM guests from being taken for the host's.
//!
//! A guest runs in a thread of its host, at addresses of its own. Only some pairs of CPU and kernel obey
//! `exclude_guest`, and nothing says which. So a run in which a guest may have been traced is decoded with no code.
//!
//! The sign of a guest is the mapping through which a process drives a virtual CPU.

use std::fs;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use etmdb_capture::GUEST;
use etmdb_core::Address;
use etmdb_image::{AddressSpace, Content, Mapping};

use crate::maps::{Backing, Region};

/// Returns whether the kernel can run guests. On Arm, KVM is never a module, so this does not change.
pub fn has_kvm() -> bool {
    static HAS_KVM: LazyLock<bool> = LazyLock::new(|| Path::new("/sys/class/misc/kvm").exists());
    *HAS_KVM
}

/// Returns whether the region is a virtual CPU's. Newer kernels end the name with its number.
pub fn is_virtual_cpu(region: &Region) -> bool {
    let Backing::File { path, .. } = &region.backing else { return false };
    path.as_os_str().as_encoded_bytes().starts_with(b"anon_inode:kvm-vcpu")
}

/// Returns whether any process that we may look at has a virtual CPU.
pub fn any_process_has_virtual_cpu() -> bool {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.flat_map(Region::all).any(|region| is_virtual_cpu(&region))
}

/// Returns the space to use in place of `host`, where any address may be a guest's. It has no code, but still says
/// which files the host had loaded.
pub fn without_code(host: &AddressSpace) -> Arc<AddressSpace> {
    let all = Mapping { range: Address(0)..Address(u64::MAX), content: Content::Missing(GUEST.into()), module: None };
    let emptied = host.mappings().iter().map(|mapping| Mapping { content: all.content.clone(), ..mapping.clone() });
    AddressSpace::new([all.clone()].into_iter().chain(emptied))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_virtual_cpu_is_known_with_or_without_its_number() {
        for (name, expected) in [
            ("anon_inode:kvm-vcpu:3", true),
            ("anon_inode:kvm-vcpu", true),
            ("anon_inode:[perf_event]", false),
            ("/tmp/anon_inode:kvm-vcpu", false),
        ] {
            let region = Region::parse(format!("1000-3000 rw-s 00000000 00:0f 1050   {name}").as_bytes()).unwrap();
            assert_eq!(is_virtual_cpu(&region), expected, "{name}");
        }
    }

    #[test]
    fn every_address_is_a_guests_whether_or_not_the_host_has_code_there() {
        let space = without_code(&AddressSpace::of_bytes(Address(0x1000), vec![0; 16]));
        for address in [0, 0x1000, 0x1010, 0xffff_8000_0000_0000] {
            let content = &space.mapping(Address(address)).unwrap().content;
            assert!(matches!(content, Content::Missing(name) if &**name == GUEST), "{address:#x}");
        }
    }
}
