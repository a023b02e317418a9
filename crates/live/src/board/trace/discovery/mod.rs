//! What this machine has for tracing: from sysfs, and from probes where sysfs does not say.

mod missing_devices;
mod pmu;
pub mod probe;
mod routes;
mod sink_kind;
pub mod sinks;
mod survey;
mod sysfs;

pub use self::pmu::Pmu;
#[cfg(test)]
pub use self::pmu::tests::sysfs;
pub use self::routes::Routes;
pub use self::sink_kind::SinkKind;
pub use self::survey::Survey;
