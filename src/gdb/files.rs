//! The files that GDB reads through the server.

use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use etmdb_core::OpenFile;
use etmdb_image::{Module, apk};
use gdbstub_target::Result;

use super::error::refused;
use super::libraries::Libraries;
use super::session::Session;

/// Opens a file. A replay serves the recording's own images and nothing else.
pub fn open(session: &mut Session, libraries: &Libraries, path: &Path) -> Result<Box<dyn OpenFile>> {
    let current = session.current();
    let latest = session.latest_code(current);
    if let Some(recorded) = session.inferior().recorded()
        && let Some(bytes) = recorded.auxiliary_file(path, latest.modules().iter().chain(libraries.past()))
    {
        return Ok(Box::new(Cursor::new(bytes)));
    }
    let is_named = |module: &&Module| session.link_map_entries().is_named(module, path);
    // A library in an APK is no file that the machine could open.
    let packaged = latest.modules().iter().filter(|module| apk::archive_of(&module.image.path).is_some());
    if let Some(module) = libraries.past().iter().chain(packaged).find(is_named) {
        return Ok(image_file(module));
    }
    let Some(recorded) = session.inferior().recorded() else {
        return session.process()?.open_file(path).map_err(refused);
    };
    let module = match recorded.program() {
        // GDB opens the dynamic linker by the name that the program has for it.
        Some(program) if program.image.headers.interpreter.as_deref() == Some(path) => {
            let linker = recorded.interpreter(&latest).cloned();
            // Going backwards, GDB never stops inside the file that it knows as the linker. A history with nothing
            // else in it could not be stepped.
            let history = session.histories().get(current);
            let is_all_there_is =
                |linker: &Module| history.is_some_and(|history| history.stays_within(&linker.range()));
            linker.filter(|linker| !is_all_there_is(linker))
        }
        program => program.into_iter().chain(latest.modules()).find(is_named).cloned(),
    };
    match module {
        Some(module) => Ok(image_file(&module)),
        None => session.present().open_file_after_exit(path),
    }
}

fn image_file(module: &Module) -> Box<dyn OpenFile> {
    let bytes = &module.image.bytes;
    if module.bias != 0 && !module.image.headers.relocatable {
        // A kernel moves itself whatever its header says, but GDB moves only a file of type ET_DYN.
        return Box::new(Cursor::new([&bytes[..16], &[3], &bytes[17..]].concat()));
    }
    Box::new(Cursor::new(bytes.clone()))
}

/// Reads a symbolic link. With no process there are none, but GDB 16 goes by the error to see if a file exists.
pub fn read_link(session: &mut Session, libraries: &Libraries, path: &Path) -> Result<PathBuf> {
    if let Ok(process) = session.process() {
        return process.read_link(path).map_err(refused);
    }
    open(session, libraries, path)?;
    Err(io::Error::from_raw_os_error(libc::EINVAL).into())
}

/// Opens a file from which GDB will take symbols, with the function bounds and unwind tables that it lacks.
pub fn open_symbol_file(session: &mut Session, libraries: &Libraries, path: &Path) -> Result<Box<dyn OpenFile>> {
    let mut file = open(session, libraries, path)?;
    // GDB's name for a library may be a link, so know the file by its size and its headers, which hold the build ID.
    let mut start = Vec::new();
    let Ok(size @ 1..) = file.seek(SeekFrom::End(0)) else { return Ok(file) };
    file.rewind()?;
    file.by_ref().take(4096).read_to_end(&mut start)?;
    let latest = session.latest_code(session.current());
    let loaded = libraries.past().iter().chain(latest.modules()).map(|module| &module.image);
    let is_live = session.inferior().live().is_some();
    let symbol_files = session.symbol_files();
    let mut images = Vec::new();
    for image in loaded.filter(|image| image.bytes.len() as u64 == size && image.bytes.starts_with(&start)) {
        // On a live machine, a debug link usually leads somewhere.
        let with_bounds = !is_live || !image.has_section(".gnu_debuglink");
        if let Some(bytes) = symbol_files.supplement(image, with_bounds) {
            file = Box::new(Cursor::new(bytes));
            images.push(image.clone());
        }
    }
    Ok(Box::new(SymbolFile { file, _is_open: symbol_files.offer(path, images) }))
}

/// An open file whose closing the frame builder can see.
struct SymbolFile {
    file: Box<dyn OpenFile>,
    _is_open: Rc<()>,
}

impl Read for SymbolFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer)
    }
}

impl Seek for SymbolFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}
