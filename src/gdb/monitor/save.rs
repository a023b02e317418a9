//! `record save`.

use std::fmt::Display;
use std::ops::ControlFlow;
use std::path::Path;

use etmdb_capture::{Destination, Shortfall};
use etmdb_core::ThreadId;
use etmdb_core::progress::Progress;
use gdbstub_target::{Error, Result};

use crate::gdb::error::failure;
use crate::gdb::session::Session;
use crate::inferior::Saving;
use crate::report::Plain;

/// The save under way, if there is one, and what to say when it is done. Dropping it abandons the file.
#[derive(Default)]
pub struct Save(Option<(Saving, String)>);

/// How far a moment's work has brought a save.
pub enum Saved {
    /// This many more bytes have been written.
    Part(u64),
    /// It is done, and the user is to be told this.
    All(String),
}

impl Save {
    /// Saves a recording from start to end, and returns what to tell the user.
    pub fn run(&mut self, session: &mut Session, thread: ThreadId, file: &str) -> Result<String> {
        self.begin(session, thread, file)?;
        let mut progress = Progress::new("Saving", None);
        loop {
            match self.go_on(session)? {
                Saved::Part(bytes) => progress.advance(bytes),
                Saved::All(message) => return Ok(message),
            }
        }
    }

    /// Begins to save a recording in which `thread` is the one that stopped, unless another has a signal.
    pub fn begin(&mut self, session: &mut Session, thread: ThreadId, file: &str) -> Result<()> {
        let (setup, stop) = session.recorder().state_to_save(thread)?;
        let file = file.strip_prefix('"').and_then(|file| file.strip_suffix('"')).unwrap_or(file);
        if file.is_empty() {
            return Err(failure("Name the file: record save FILE. It is written where the server runs."));
        }
        let in_home = file.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let destination = Destination::new(in_home.as_deref().unwrap_or(Path::new(file))).map_err(on_this_host)?;
        let recording = session.recorder().recording(&setup, stop)?;
        let message = format!(
            "Saved the history{} to {} on {}, where the server runs. Open it with `etmdb replay`.\n",
            if recording.core.is_some() { " and a core" } else { "" },
            Plain(destination.path.display()),
            host()
        );
        self.0 = Some((Saving::start(recording, destination)?, message));
        Ok(())
    }

    /// Goes on for a moment with the save that was begun.
    pub fn go_on(&mut self, session: &mut Session) -> Result<Saved> {
        let (saving, message) = self.0.take().ok_or_else(|| failure("Nothing is being saved."))?;
        match saving.go_on(&mut |address, buffer| session.present().read_memory(address, buffer)) {
            ControlFlow::Continue((saving, bytes)) => {
                self.0 = Some((saving, message));
                Ok(Saved::Part(bytes))
            }
            ControlFlow::Break(result) => {
                result.map(|short| Saved::All(with_shortfall(message, short))).map_err(on_this_host)
            }
        }
    }

    /// Gives the save up, and says what became of the file, which may have been finished just in time.
    pub fn abandon(&mut self) -> String {
        let Some((mut saving, message)) = self.0.take() else { return String::new() };
        match saving.end() {
            Ok(shortfall) => with_shortfall(message, shortfall),
            Err(_) => "Nothing was saved, and no file was changed.\n".into(),
        }
    }
}

fn with_shortfall(message: String, shortfall: Option<Shortfall>) -> String {
    match shortfall {
        Some(shortfall) => format!("{message}{shortfall}\n"),
        None => message,
    }
}

fn host() -> String {
    Plain(nix::unistd::gethostname().unwrap_or_default().display()).to_string()
}

fn on_this_host(error: impl Display) -> Error {
    failure(format!("On {}, where the server runs: {}", host(), Plain(error)))
}
