//! What is acknowledged stays: through kills, a power cut, damaged files and a full disk.

mod damage;
mod full_disk;
mod kills;
mod syncs;

use libtest_mimic::Trial;

pub fn trials() -> Vec<Trial> {
    [kills::trials(), syncs::trials(), damage::trials(), full_disk::trials()]
        .into_iter()
        .flatten()
        .collect()
}
