//! The decoder's input: real trace bytes, with all that is needed to read them.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::ThreadId;
use etmdb_image::AddressSpace;

use super::{Context, etm3, etm4};

/// The number that tags a source's bytes in CoreSight frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TraceId(pub u8);

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#04x}", self.0)
    }
}

/// A trace protocol, with the registers that say how it was configured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// ETMv4, and ETE, which extends it.
    Etm4(etm4::Config),
    /// ETMv3, and PTM, which grew out of it.
    Etm3(etm3::Config),
}

impl Protocol {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Etm4(config) => config.name(),
            Self::Etm3(config) => config.name(),
        }
    }

    /// By name: the one that holds the options, and then the ID registers.
    pub fn registers(&self) -> Vec<(&'static str, u32)> {
        match self {
            Self::Etm4(config) => vec![
                ("TRCCONFIGR", config.trcconfigr),
                ("TRCIDR0", config.trcidr0),
                ("TRCIDR1", config.trcidr1),
                ("TRCIDR2", config.trcidr2),
                ("TRCIDR8", config.trcidr8),
                ("TRCDEVARCH", config.trcdevarch),
            ],
            Self::Etm3(config) => vec![("ETMCR", config.etmcr), ("ETMIDR", config.etmidr), ("ETMCCER", config.etmccer)],
        }
    }

    /// Names a setting that changes the meaning of the trace in a way that we do not follow.
    pub fn unsupported(&self) -> Option<&'static str> {
        match self {
            Self::Etm4(config) => config.unsupported(),
            Self::Etm3(config) => config.unsupported(),
        }
    }
}

/// One core's trace unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracer {
    pub id: TraceId,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// 16-byte formatter frames, in which several sources may be interleaved.
    Frames,
    /// The bytes of this source alone.
    Raw(TraceId),
}

/// Trace that is known to be missing between chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The buffer wrapped, and newer trace overwrote it.
    Wrapped,
    /// The kernel had no room for it, or could not start the tracer.
    Truncated,
    /// The kernel's records of where the chunks are were lost.
    RecordsLost,
    /// The file that holds the trace is cut short.
    FileCut,
    /// Recording was paused while no GDB was connected.
    Paused,
    /// The thread ran at a time or in a place that was not being traced.
    Untraced,
}

/// Says which code a source was running.
pub trait CodeMap: Any + Send + Sync {
    fn space(&self, source: TraceId, context: &Context) -> Arc<AddressSpace>;
}

/// One address space, whatever the source and the context.
impl CodeMap for Arc<AddressSpace> {
    fn space(&self, _: TraceId, _: &Context) -> Arc<AddressSpace> {
        self.clone()
    }
}

/// What a sink delivered at one time. Decoding starts afresh at each chunk.
#[derive(Clone)]
pub struct Chunk {
    pub bytes: Bytes,
    pub framing: Framing,
    /// The sources that may be in it. The bytes of any other are skipped.
    pub tracers: Arc<[Tracer]>,
    pub code: Arc<dyn CodeMap>,
    /// The thread that ran, where the trace has no context IDs to say so.
    pub thread: Option<ThreadId>,
    /// What was lost just before it. A chunk with no bytes may carry a loss alone.
    pub loss: Option<Loss>,
}
