//! Trace units, and the protocols that they speak.

use super::{TraceId, etm3, etm4};

/// A trace protocol, with the registers that say how it was configured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// ETMv4, and ETE, which extends it.
    Etm4(etm4::Config),
    /// ETMv3, and PTM, which grew out of it.
    Etm3(etm3::Config),
}

impl Protocol {
    /// Returns "ETMv4", "ETE", "ETMv3" or "PTM".
    pub fn name(&self) -> &'static str {
        match self {
            Self::Etm4(config) => config.name(),
            Self::Etm3(config) => config.name(),
        }
    }

    /// Returns the registers by name: the one that holds the options, and then the ID registers.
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
    /// The ID that tags its bytes in frames.
    pub id: TraceId,
    /// Its protocol and configuration.
    pub protocol: Protocol,
}
