//! No default loses data, opens a door or gives a wrong answer.

mod clock;
mod gc;

use libtest_mimic::Trial;

pub fn trials() -> Vec<Trial> {
    [gc::trials(), clock::trials()].into_iter().flatten().collect()
}
