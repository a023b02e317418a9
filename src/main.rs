//! The `etmdb` command.

fn main() -> std::process::ExitCode {
    etmdb::main()
}
