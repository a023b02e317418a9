//! The question about the past that is being answered. The script asks for a moment's work at a time, so that Ctrl-C
//! can come in between.

use std::time::Instant;

use etmdb_core::{Address, ThreadId};
use etmdb_history::Position;
use etmdb_replay::{Doubts, PointerCheck, PointerFacts, View, Write, WriteProgress, WriteSearch};

/// The memory that a search for writes is about.
#[derive(Clone, Copy)]
pub struct Subject {
    pub address: Address,
    pub length: u64,
}

/// What is being looked for.
pub enum Question {
    /// The last write, to go to.
    LastWrite(WriteSearch, Subject),
    /// Some more of the writes, for a script.
    Writes(WriteSearch),
    Heap(PointerCheck, HeapSubject),
}

/// The pointer that a question about the heap is about.
pub struct HeapSubject {
    pub address: Address,
    pub place: (ThreadId, Position),
    /// The register that was taken to have it, if the user has not said what does.
    pub register: Option<u16>,
    /// Whether a script asks.
    pub wants_data: bool,
}

/// What a moment's work has come to.
pub enum Answer {
    /// The search goes on. This much of it is done, if that is known.
    Working(Option<u64>),
    LastWrite(Result<Write, (Position, Doubts)>, Subject),
    /// These writes have been found. Unless they are the last, the question can be asked on.
    Writes {
        writes: Vec<Write>,
        are_last: bool,
    },
    Heap(Box<PointerFacts>, HeapSubject),
}

/// One GDB's question.
#[derive(Default)]
pub struct Questions {
    current: Option<Question>,
    /// What the last `record last` was about.
    pub last_subject: Option<Subject>,
}

impl Questions {
    pub fn ask(&mut self, question: Question) {
        self.current = Some(question);
    }

    pub fn is_asked(&self) -> bool {
        self.current.is_some()
    }

    pub fn abandon(&mut self) {
        self.current = None;
    }

    /// Works until the deadline. Returns `None` if there is no question.
    pub fn advance(&mut self, view: &mut View<'_>, deadline: Instant) -> Option<Answer> {
        let mut writes = Vec::new();
        loop {
            let mut percent = None;
            self.current = Some(match self.current.take()? {
                Question::LastWrite(mut search, subject) => match search.advance(view) {
                    WriteProgress::Working => Question::LastWrite(search, subject),
                    WriteProgress::Found(write) => return Some(Answer::LastWrite(Ok(write), subject)),
                    WriteProgress::Ended(position, doubts) => {
                        return Some(Answer::LastWrite(Err((position, doubts)), subject));
                    }
                },
                Question::Writes(mut search) => {
                    match search.advance(view) {
                        WriteProgress::Working => {}
                        WriteProgress::Found(write) => writes.push(write),
                        WriteProgress::Ended(..) => return Some(Answer::Writes { writes, are_last: true }),
                    }
                    Question::Writes(search)
                }
                Question::Heap(mut check, subject) => {
                    if let Some(facts) = check.advance(view) {
                        return Some(Answer::Heap(Box::new(facts), subject));
                    }
                    percent = Some(check.percent_done(view));
                    Question::Heap(check, subject)
                }
            });
            if Instant::now() >= deadline {
                return Some(if writes.is_empty() {
                    Answer::Working(percent)
                } else {
                    Answer::Writes { writes, are_last: false }
                });
            }
        }
    }
}
