//! Bitmaps, on the strings' keys, with offsets at the inline limit, chunk seams and piece seams.

use super::{Family, Form, exact};
use crate::differential::dice::Dice;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("string", |dice| vec![dice.key("string")]),
        ("bit", |dice| vec![bit(dice).to_string().into()]),
        ("index", |dice| vec![index(dice)]),
        ("field", |dice| vec![dice.pick(TYPES), field_offset(dice)]),
        ("amount", |dice| vec![dice.pick(AMOUNTS)]),
    ],
    data_type: None,
};

const FORMS: &[Form] = &[
    exact(8, "SETBIT <string> <bit> (0|1|1)"),
    exact(1, "(SETBIT <string> (-1|4294967296|7) (1|2|-1)|GETBIT <string> <integer>)"),
    exact(3, "GETBIT <string> <bit>"),
    exact(6, "BITCOUNT <string> [<index> <index> [BYTE|BIT|BIT]]"),
    exact(3, "BITPOS <string> (0|1) [<index>]"),
    exact(5, "BITPOS <string> (0|1) <index> <index> [BYTE|BIT|BIT]"),
    exact(5, "BITOP (AND|OR|XOR) <string> (<string>){3}"),
    exact(5, "BITOP (DIFF|DIFF1|ANDOR|ONE) <string> (<string>){4}"),
    exact(2, "BITOP NOT <string> <string>"),
    // One write cannot fail, since Redis hides a string's growth from WATCH if all of them do.
    exact(
        8,
        "BITFIELD <string> [OVERFLOW SAT] (SET|INCRBY) <field> <amount> \
         [GET <field>|[OVERFLOW (WRAP|SAT|FAIL)] (SET|INCRBY) <field> <amount>]{6}",
    ),
    exact(3, "(BITFIELD|BITFIELD_RO) <string> [GET <field>|OVERFLOW FAIL]{4}"),
    exact(1, "BITFIELD_RO <string> (GET (u64|i0|I8|u8) (0|-1)|SET <field> 1)"),
];

const TYPES: &[&str] = &["u1", "i1", "u5", "i5", "u8", "i8", "i16", "u32", "u63", "i63", "i64"];
#[rustfmt::skip]
const AMOUNTS: &[&str] = &[
    "0", "1", "-1", "15", "16", "-17", "127", "128", "-128", "255", "256", "4294967295",
    "4611686018427387904", "-4611686018427387905", "9223372036854775807", "-9223372036854775808",
    "-9223372036854775681", "-9223372036854775680",
];

fn byte(dice: &mut Dice) -> usize {
    *dice.choose(&[0, 0, 0, 0, 40, 4092, 16_380, 32_764, 81_916]) + dice.roll(0..=8)
}

fn bit(dice: &mut Dice) -> usize {
    byte(dice) * 8 + dice.roll(0..=7)
}

fn index(dice: &mut Dice) -> Vec<u8> {
    let size = match dice.roll(1..=10) {
        1 => i64::MAX as usize,
        2..=5 => bit(dice),
        _ => byte(dice),
    };
    format!("{}{size}", dice.choose(&["", "-"])).into()
}

fn field_offset(dice: &mut Dice) -> Vec<u8> {
    match dice.percent(30) {
        true => format!("#{}", dice.roll(0..=5)).into(),
        false => bit(dice).to_string().into(),
    }
}
