//! The options for collecting old versions on TiKV.

use super::options::Setting;
use super::values::{YES_NO, name_of, yes_no};

#[derive(Clone, Copy, Debug)]
pub struct GcOptions {
    pub is_on: bool,
}

impl Default for GcOptions {
    fn default() -> Self {
        Self { is_on: true }
    }
}

pub const OPTIONS: &[Setting] = &[Setting::new(
    "tikv-gc",
    "Whether Rutile has the TiKV cluster drop old versions. Set `no` where TiDB does that already.",
    |config| name_of(config.tikv_gc.is_on, YES_NO),
    |config, text| yes_no(text).map(|on| config.tikv_gc.is_on = on),
)
.live()];
