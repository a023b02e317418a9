//! Builds the programs in tests/programs/values, with the libraries that they use.

use std::path::{Path, PathBuf};
use std::process::Command;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// C sources inside a crate, which Cargo fetches but never builds.
#[derive(Clone, Copy)]
pub struct Library {
    package: &'static str,
    /// The start of its directory's name, within `parent`.
    parent: &'static str,
    directory: &'static str,
    wanted: fn(&str) -> bool,
}

pub const ZLIB: Library =
    Library { package: "libz-sys", parent: "src", directory: "zlib", wanted: |name| !name.starts_with("gz") };
pub const LUA: Library = Library { package: "lua-src", parent: "", directory: "lua-5.4", wanted: |_| true };
pub const SQLITE: Library =
    Library { package: "libsqlite3-sys", parent: "", directory: "sqlite3", wanted: |name| name == "sqlite3.c" };

fn entries(directory: &Path, wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let paths = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| wanted(path.file_name().unwrap().to_str().unwrap())).collect();
    paths.sort();
    paths
}

impl Library {
    /// Returns the arguments that link a program with the library. The object is kept, since SQLite takes a minute.
    pub fn arguments(self, optimisation: &str) -> Vec<String> {
        let metadata =
            run(Command::new(env!("CARGO")).args(["metadata", "--locked", "--format-version=1"]).current_dir(ROOT));
        let metadata: serde_json::Value = serde_json::from_slice(&metadata).unwrap();
        let package =
            metadata["packages"].as_array().unwrap().iter().find(|package| package["name"] == self.package).unwrap();
        let parent = Path::new(package["manifest_path"].as_str().unwrap()).with_file_name(self.parent);
        let sources = &entries(&parent, |name| name.starts_with(self.directory))[0];

        let target = Path::new(metadata["target_directory"].as_str().unwrap());
        let cache = target.join(format!("tmp/gcc-{}", compiler_version()));
        let object = cache.join(format!("{}-{}{optimisation}.o", self.package, package["version"].as_str().unwrap()));
        if !object.exists() {
            std::fs::create_dir_all(&cache).unwrap();
            let partial = tempfile::NamedTempFile::new_in(&cache).unwrap();
            let files = entries(sources, |name| name.ends_with(".c") && (self.wanted)(name));
            // Lua would seed its hashes from the clock, and take another path in each run.
            let flags = ["-r", "-w", optimisation, "-DSQLITE_OMIT_LOAD_EXTENSION", "-Dluai_makeseed(L)=0", "-o"];
            run(Command::new("aarch64-linux-gnu-gcc").args(flags).arg(partial.path()).args(files));
            partial.persist(&object).unwrap();
        }
        vec![format!("-I{}", sources.display()), object.display().to_string()]
    }
}

pub fn compiler_version() -> String {
    String::from_utf8(run(Command::new("aarch64-linux-gnu-gcc").arg("-dumpfullversion"))).unwrap().trim().into()
}

pub fn source(name: &str) -> PathBuf {
    Path::new(ROOT).join("tests/programs/values").join(name)
}

pub fn compile(name: &str, flags: &[&str], output: &Path) {
    let compiler = if name.ends_with(".cpp") { "aarch64-linux-gnu-g++" } else { "aarch64-linux-gnu-gcc" };
    run(Command::new(compiler).arg(source(name)).args(flags).args(["-w", "-lm", "-o"]).arg(output));
}

/// Runs a command and returns its standard output. `timeout` turns a hang into a failure.
pub fn run(command: &mut Command) -> Vec<u8> {
    let mut limited = Command::new("timeout");
    limited.arg("900").arg(command.get_program()).args(command.get_args());
    let output = limited.current_dir(command.get_current_dir().unwrap_or(Path::new("."))).output().unwrap();
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
