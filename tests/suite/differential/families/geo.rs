//! Places. They gather at all scales around a few spots, the map's edges among them.

use super::{Family, Form, checked, exact};
use crate::differential::check::{Case, Check};
use crate::differential::dice::Dice;
use crate::support::client::Command;
use crate::support::reply::Reply;

pub const FAMILY: Family = Family {
    forms: FORMS,
    holes: &[
        ("geo", |dice| vec![if dice.percent(85) { dice.pick(KEYS) } else { dice.key("zset") }]),
        ("zset", |dice| vec![dice.key("zset")]),
        ("point", point),
        ("place", |dice| vec![format!("place:{}", dice.roll(0..=12)).into()]),
        ("places", places),
        ("size", |dice| vec![dice.pick(SIZES)]),
        ("unit", |dice| vec![dice.pick(&["m", "km", "KM", "km", "ft", "mi"])]),
        ("count", |dice| vec![dice.pick(&["1", "2", "5", "70", "900", "0"])]),
    ],
    data_type: None,
};

/// Redis's partial sort leaves members at equal distances in any order.
const SAME_DISTANCES: Check = Check::forgiving(|case: &Case| {
    let distances = |reply: &Reply| -> Option<Vec<Option<Reply>>> {
        let distance = |hit: &Reply| hit.items().ok()?.get(1).cloned();
        Some(reply.items().ok()?.iter().map(distance).collect())
    };
    distances(case.expected).is_some_and(|expected| distances(case.actual) == Some(expected))
});

const FORMS: &[Form] = &[
    exact(8, "GEOADD <geo> <places>"),
    exact(5, "GEOADD <geo> [NX|XX|CH]{2} (<point> <place>){3}"),
    exact(1, "ZADD <geo> (<float>|<integer>|-5e15|1.5e19) <place>"),
    exact(3, "(GEOPOS|GEOHASH) <geo> [<place>]{3}"),
    exact(3, "GEODIST <geo> <place> <place> [<unit>]"),
    exact(
        10,
        "GEOSEARCH <geo> (FROMMEMBER <place>|FROMLONLAT <point>) \
         (BYRADIUS <size> <unit>|BYBOX <size> <size> <unit>) \
         [ASC|DESC] [ANY COUNT <count>] [WITHDIST|WITHHASH|WITHCOORD]{3}",
    ),
    checked(
        3,
        "GEOSEARCH <geo> WITHDIST FROMLONLAT <point> BYRADIUS <size> <unit> [DESC] COUNT <count>",
        SAME_DISTANCES,
    ),
    exact(
        1,
        "GEOSEARCH <geo> (FROMMEMBER <place>|FROMLONLAT <point>|BYRADIUS <size> m|BYBOX 1 <size> km\
         |ANY|ASC|STOREDIST){5}",
    ),
    exact(
        3,
        "GEOSEARCHSTORE (<zset>|<geo>) <geo> (FROMMEMBER <place>|FROMLONLAT <point>) \
         (BYRADIUS <size> <unit>|BYBOX <size> <size> <unit>) [ANY COUNT <count>] [STOREDIST]",
    ),
    exact(
        5,
        "((GEORADIUS|GEORADIUS_RO) <geo> <point>|(GEORADIUSBYMEMBER|GEORADIUSBYMEMBER_RO) <geo> <place>) \
         <size> <unit> [ASC|DESC|ANY COUNT <count>|WITHDIST|WITHCOORD|(STORE|STOREDIST) <zset>]{3}",
    ),
];

const KEYS: &[&str] = &["geo:0", "geo:1"];
const SIZES: &[&str] =
    &["0", "0.5", "3", "20", "150", "150", "700", "2500", "6000", "15000", "50000", "inf", "-1"];
const SPOTS: &[(f64, f64)] =
    &[(13.36, 38.11), (0.0, 0.0), (180.0, -70.0), (-180.0, -70.0), (-100.0, 85.051_128_78)];

fn point(dice: &mut Dice) -> Command {
    let (longitude, latitude) = *dice.choose(SPOTS);
    let spread = *dice.choose(&[0.0, 0.0001, 0.02, 1.0, 20.0, 120.0]);
    let mut near = |degrees: f64, max: f64| {
        let moved = degrees + spread * (dice.roll(0..=2000) as f64 / 1000.0 - 1.0);
        moved.clamp(-max, max).to_string().into()
    };
    vec![near(longitude, 180.0), near(latitude, 85.051_128_78)]
}

fn places(dice: &mut Dice) -> Command {
    let most = *dice.choose(&[13, 13, 140, 1500]);
    let place = |n| [point(dice), vec![format!("place:{n}").into()]].concat();
    (0..most).flat_map(place).collect()
}
