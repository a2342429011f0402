//! Collecting old versions on a TiKV cluster that others may share.

use libtest_mimic::Trial;

pub fn trials() -> Vec<Trial> {
    Vec::new()
}
