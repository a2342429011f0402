//! Random arguments that any family may use.
//!
//! Names come from small pools, so that commands meet each other's data. Sizes gather at the
//! edges of Redis's encodings and of Rutile's layout.

use std::ops::RangeInclusive;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::families::{FAMILIES, Family};
use crate::support::client::Command;

/// Makes the words for one `<name>` in a template.
pub type Hole = (&'static str, fn(&mut Dice) -> Command);

pub const HOLES: &[Hole] = &[
    ("key", |dice| vec![dice.any_key()]),
    ("value", |dice| vec![dice.value()]),
    ("integer", |dice| vec![dice.pick(INTEGERS)]),
    ("float", |dice| vec![dice.pick(FLOATS)]),
    ("glob", |dice| vec![dice.pick(GLOBS)]),
    ("db", |dice| vec![dice.pick(&["0", "0", "0", "0", "1", "1", "15", "16", "-1"])]),
    ("seconds", |dice| vec![dice.lifetime(1)]),
    ("ms", |dice| vec![dice.lifetime(1000)]),
    ("at-seconds", |dice| vec![dice.moment(1)]),
    ("at-ms", |dice| vec![dice.moment(1000)]),
];

/// In the year 2223. Absolute expiry times start here, and relative ones end long before.
pub const FAR_FUTURE_SECONDS: i64 = 8_000_000_000;

#[rustfmt::skip]
const INTEGERS: &[&str] = &[
    "0", "1", "1", "2", "7", "-1", "-3", "100", "9999", "10000", "2147483648", "-0", "+1", "01", " 1",
    "9223372036854775807", "9223372036854775806", "-9223372036854775808", "9223372036854775808",
];
#[rustfmt::skip]
const FLOATS: &[&str] = &[
    "0", "1", "-1", "0.1", "0.2", "-0.3", "1.5", "3.0e3", "1e-5", "1e17", "1e-18", "-0.0", ".5", "5.",
    "123456789.123456789", "3.14159265358979323846", "1e30", "0x1p4", "inf", "-inf", "nan", "1e", "1 ",
];
const GLOBS: &[&str] =
    &["*", "*", "*1", "s*", "h*:?", "f?", "f[1-3]*", "*[^0]", "*\\:*", "??", "", "[", "*a*s*"];

pub struct Dice {
    rng: StdRng,
    lifetimes_drawn: i64,
    /// Those whose keys a command for any type may get.
    families: &'static [Family],
}

impl Dice {
    pub fn new(seed: u64) -> Dice {
        Dice::among(FAMILIES, seed)
    }

    pub fn among(families: &'static [Family], seed: u64) -> Dice {
        Dice { rng: StdRng::seed_from_u64(seed), lifetimes_drawn: 0, families }
    }

    pub fn roll(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.random_range(range)
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.roll(1..=100) <= chance
    }

    pub fn choose<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.roll(0..=choices.len() - 1)]
    }

    pub fn pick(&mut self, words: &[&str]) -> Vec<u8> {
        self.choose(words).as_bytes().to_vec()
    }

    /// Usually a key that commands of this type use, and sometimes one of any type.
    pub fn key(&mut self, type_name: &str) -> Vec<u8> {
        if self.percent(8) { self.any_key() } else { self.key_of(type_name) }
    }

    fn any_key(&mut self) -> Vec<u8> {
        let types: Vec<_> =
            self.families.iter().filter_map(|family| family.data_type.as_ref()).collect();
        match self.roll(1..=30) {
            1 => Vec::new(),
            2 => b"\xff\x00\xfe".to_vec(),
            _ => {
                let name = self.choose(&types).name;
                self.key_of(name)
            }
        }
    }

    fn key_of(&mut self, type_name: &str) -> Vec<u8> {
        let n = self.roll(0..=4);
        let name = format!("{type_name}:{n}").into_bytes();
        match n {
            3 => padded(name, 512),
            4 => padded(name, 513),
            _ => name,
        }
    }

    pub fn value(&mut self) -> Vec<u8> {
        let length = match self.roll(1..=100) {
            1..=25 => return self.pick(INTEGERS),
            26..=35 => return self.pick(FLOATS),
            36..=65 => return self.pick(&["", "a", "bc", "word", "\0", "\r\n", "é", "a b"]),
            66..=78 => *self.choose(&[20, 21, 44, 45, 63, 64, 65]),
            79..=90 => self.roll(100..=1200),
            91..=96 => self.roll(4094..=4098),
            97..=98 => self.roll(16_382..=16_386),
            _ => self.roll(20_000..=50_000),
        };
        // A few runs: misplaced bytes show, and the value still prints in one line.
        let mut value = Vec::with_capacity(length);
        while value.len() < length {
            let end = (value.len() + self.roll(1..=length / 2)).min(length);
            value.resize(end, *self.choose(b"abcdefgh\0\xff"));
        }
        value
    }

    /// A relative expiry time. Valid ones are whole days and do not repeat for 10,007 draws, or
    /// the outcome of GT and LT would depend on whether a millisecond passed between commands.
    fn lifetime(&mut self, per_second: i64) -> Vec<u8> {
        if self.percent(12) {
            return self.pick(&["0", "-1", "9223372036854775807", "-9223372036854775808"]);
        }
        self.lifetimes_drawn += 1;
        let days = 1 + self.lifetimes_drawn * 7919 % 10_007;
        (days * 86_400 * per_second).to_string().into()
    }

    /// An absolute expiry time, long past or far off. These do repeat, to test GT and LT on ties.
    fn moment(&mut self, per_second: i64) -> Vec<u8> {
        if self.percent(15) {
            return self.pick(&["0", "-1", "1", "1000"]);
        }
        let offset = self.choose(&[0, 1, 499, 500, 1000]);
        (FAR_FUTURE_SECONDS * per_second + offset).to_string().into()
    }
}

/// Pads at the front, so that long names differ only in their last bytes.
pub fn padded(name: Vec<u8>, length: usize) -> Vec<u8> {
    [vec![b'_'; length - name.len()], name].concat()
}
