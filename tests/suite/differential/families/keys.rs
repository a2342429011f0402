//! Commands that take a key of any type, and expiry.

use super::{Family, Form, checked, exact, walk};
use crate::differential::check::{Check, is_valid_pick};
use crate::support::client::words;

pub const FAMILY: Family = Family { forms: FORMS, holes: &[], data_type: None };

const RANDOM_KEY: Check = Check {
    witness: Some(|_| words("KEYS *")),
    ..Check::forgiving(|case| is_valid_pick(case, 1, 1, false))
};

const FORMS: &[Form] = &[
    exact(8, "(DEL|UNLINK) (<key>){3}"),
    exact(4, "(EXISTS|TOUCH) (<key>){4}"),
    exact(3, "TYPE <key>"),
    checked(3, "OBJECT ENCODING <key>", Check::ENCODING),
    exact(4, "(RENAME|RENAMENX) <key> <key>"),
    exact(5, "COPY <key> <key> [DB <db>] [REPLACE]"),
    exact(3, "MOVE <key> <db>"),
    exact(5, "(EXPIRE <key> <seconds>|PEXPIRE <key> <ms>) [NX|XX|GT|LT]{2}"),
    exact(5, "(EXPIREAT <key> <at-seconds>|PEXPIREAT <key> <at-ms>) [NX|XX|GT|LT]{2}"),
    exact(3, "PERSIST <key>"),
    checked(4, "(TTL|EXPIRETIME) <key>", Check::SECONDS),
    checked(4, "(PTTL|PEXPIRETIME) <key>", Check::MILLISECONDS),
    checked(3, "KEYS <glob>", Check::UNORDERED),
    checked(2, "RANDOMKEY", RANDOM_KEY),
    walk(5, "SCAN 0 [MATCH <glob>] [COUNT (1|4|100|0)] [TYPE (STRING|HASH|LIST|SET|ARRAY)]", 1, 1),
];
