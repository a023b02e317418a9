//! The kinds of sink, told apart by their names.

/// A kind of sink. The kinds are in the kernel's order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SinkKind {
    Trbe,
    Etr,
    /// A TMC with on-chip RAM, which is an ETF or is configured as an ETB.
    Etf,
    /// The older ETB, which has a driver of its own.
    Etb,
    UltraSoc,
    Unknown,
    /// A trace port or a stand-in for one, from which perf can read nothing.
    Port,
}

impl SinkKind {
    /// Returns the kind of `tmc_etr0`, and of older and vendors' names such as `20070000.etr` and `coresight-tmc-etr`.
    pub fn of(name: &str) -> Self {
        let signs = [
            ("trbe", Self::Trbe),
            ("etr", Self::Etr),
            ("etf", Self::Etf),
            ("tmc", Self::Etf),
            ("etb", Self::Etb),
            ("ultra_smb", Self::UltraSoc),
            ("tpiu", Self::Port),
            ("dummy", Self::Port),
        ];
        signs.into_iter().find(|(sign, _)| name.contains(sign)).map_or(Self::Unknown, |(_, kind)| kind)
    }
}
