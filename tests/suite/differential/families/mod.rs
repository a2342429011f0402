//! The commands that the differential test sends, one file for each family.
//!
//! To add a command, add a [`Form`]; `grammar` explains its template. To add a type, add a file
//! and list it in [`FAMILIES`], or in [`MODULES`] if Redis needs a module for it.

mod arrays;
mod bitmaps;
mod bloom;
mod databases;
mod geo;
pub mod hashes;
mod hyperloglogs;
mod json;
mod keys;
mod lists;
mod scripts;
mod sets;
mod sorted_sets;
mod sorting;
mod streams;
mod strings;

use anyhow::Result;

use super::check::Check;
use super::dice::Hole;
use super::pair::Pair;

pub const FAMILIES: &[Family] = &[
    strings::FAMILY,
    bitmaps::FAMILY,
    hyperloglogs::FAMILY,
    hashes::FAMILY,
    lists::FAMILY,
    arrays::FAMILY,
    sets::FAMILY,
    sorted_sets::FAMILY,
    geo::FAMILY,
    streams::FAMILY,
    sorting::FAMILY,
    keys::FAMILY,
    databases::FAMILY,
    scripts::FAMILY,
];

/// The types of Redis's modules. Each has a run of its own, among the commands for any key.
pub const MODULES: &[(&str, &[Family])] = &[
    // A test's name, and its families.
    ("bloom", &[bloom::FAMILY, OTHER_TYPE, keys::FAMILY, databases::FAMILY]),
    ("json", &[json::FAMILY, OTHER_TYPE, keys::FAMILY, databases::FAMILY]),
];

/// Just enough of another type for a module's commands to meet it.
const OTHER_TYPE: Family = Family {
    forms: &[exact(2, "SET <key> <integer> [NX|KEEPTTL|GET]"), exact(1, "GET <key>")],
    ..strings::FAMILY
};

pub struct Family {
    pub forms: &'static [Form],
    /// Holes beyond those in `dice`.
    pub holes: &'static [Hole],
    pub data_type: Option<DataType>,
}

pub struct DataType {
    /// As TYPE answers.
    pub name: &'static str,
    /// Compares all that one key of this type holds.
    pub audit: fn(&mut Pair, &[u8]) -> Result<()>,
}

pub struct Form {
    /// How often it is drawn, relative to the forms of all families.
    pub weight: usize,
    pub template: &'static str,
    pub kind: Kind,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Call(Check),
    /// A whole scan, with the cursor in word `cursor_at` and `width` strings to an entry.
    Walk {
        cursor_at: usize,
        width: usize,
    },
}

const fn exact(weight: usize, template: &'static str) -> Form {
    checked(weight, template, Check::EXACT)
}

const fn checked(weight: usize, template: &'static str, check: Check) -> Form {
    Form { weight, template, kind: Kind::Call(check) }
}

const fn walk(weight: usize, template: &'static str, cursor_at: usize, width: usize) -> Form {
    Form { weight, template, kind: Kind::Walk { cursor_at, width } }
}
