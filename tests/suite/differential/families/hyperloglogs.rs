//! HyperLogLogs. The audit of strings compares their bytes, and so does GET here.

use super::{Family, Form, exact};
use crate::differential::dice::Dice;
use crate::support::client::Command;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("sound", |dice| vec![dice.pick(&["hll:0", "hll:1", "hll:2", "hll:3"])]),
        ("doubtful", |dice| vec![dice.pick(&["doubtful:0", "doubtful:1"])]),
        ("elements", elements),
        ("runs", |dice| vec![dice.choose::<&[u8]>(&[b"\x00", b"\x83", b"\x7f\xff"]).to_vec()]),
    ],
    data_type: None,
};

/// A key that may be damaged gets one element at a time, since Redis keeps half of a failed PFADD.
const FORMS: &[Form] = &[
    exact(10, "PFADD <sound> <elements>"),
    exact(3, "PFADD <sound> [<value>]{3}"),
    exact(3, "PFADD (<doubtful>|<doubtful>|<key>) [<value>]"),
    exact(5, "PFCOUNT (<sound>|<sound>|<doubtful>|<key>)"),
    exact(3, "PFCOUNT <sound> (<sound>|<sound>|<doubtful>|<key>){2}"),
    exact(4, "PFMERGE (<sound>|<doubtful>) [<sound>|<sound>|<doubtful>|<key>]{2}"),
    exact(5, "GET (<sound>|<doubtful>)"),
    exact(2, "DEL (<sound>|<doubtful>)"),
    exact(1, "(APPEND <doubtful> <runs>|SETBIT <doubtful> (0|39|64|120) (0|1))"),
];

/// A sparse string turns dense at about 1,700 elements.
fn elements(dice: &mut Dice) -> Command {
    let (first, most) = (dice.roll(0..=20_000), *dice.choose(&[3, 40, 400, 1500]));
    (first..first + dice.roll(1..=most)).map(|n| format!("element:{n}").into()).collect()
}
