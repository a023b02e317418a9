//! Draws the progress that the libraries report, as a bar on standard error.

use std::io::{self, Write};

use etmdb_core::progress::{Indicator, Progress, set_display};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Makes long work show a bar from now on, if standard error is a terminal.
pub fn install() {
    set_display(|label, total, done| Box::new(Bar::new(label, total, done)));
}

/// A progress bar that is wiped when dropped.
struct Bar(ProgressBar);

impl Bar {
    fn new(label: &'static str, total: Option<u64>, done: u64) -> Self {
        let style = ProgressStyle::with_template(match total {
            Some(_) => "etmdb: {prefix} {bar:30} {percent}%, {eta} left",
            None => "etmdb: {prefix} {binary_bytes}",
        });
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::stderr_with_hz(5));
        Self(bar.with_style(style.expect("the template is fixed")).with_prefix(label).with_position(done))
    }
}

impl Indicator for Bar {
    fn update(&mut self, done: u64) {
        self.0.set_position(done);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Standard output, which shows its progress if it goes to a file. Any other reader may be using the terminal itself.
pub struct Output(Option<Progress>);

impl Default for Output {
    fn default() -> Self {
        let is_file =
            nix::sys::stat::fstat(io::stdout()).is_ok_and(|file| file.st_mode & libc::S_IFMT == libc::S_IFREG);
        Self(is_file.then(|| Progress::new("Writing", None)))
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = io::stdout().write(bytes)?;
        if let Some(progress) = &mut self.0 {
            progress.advance(written as u64);
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
