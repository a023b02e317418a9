//! QEMU's versions, and the build of the plugin that each one loads.

/// QEMU's major and minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QemuVersion(u32, u32);

pub const OLDEST: QemuVersion = QemuVersion(7, 2);
pub const NEWEST_TESTED: QemuVersion = QemuVersion(11, 1);

impl QemuVersion {
    /// Reads a line such as `qemu-aarch64 version 7.2.22 (Debian 1:7.2+dfsg-7)`.
    pub(super) fn parse(banner: &str) -> Option<Self> {
        let (_, rest) = banner.split_once(" version ")?;
        let mut numbers = rest.split(|c: char| !c.is_ascii_digit());
        Some(Self(numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }

    /// Returns the build of our plugin that this QEMU loads. Each is for one version of the plugin interface.
    pub(super) fn plugin(self) -> &'static [u8] {
        if self < QemuVersion(9, 0) {
            include_bytes!(concat!(env!("OUT_DIR"), "/plugin-1.so"))
        } else if self < QemuVersion(11, 1) {
            include_bytes!(concat!(env!("OUT_DIR"), "/plugin-2.so"))
        } else {
            include_bytes!(concat!(env!("OUT_DIR"), "/plugin-7.so"))
        }
    }
}

impl std::fmt::Display for QemuVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
