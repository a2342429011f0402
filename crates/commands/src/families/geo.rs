//! Places, kept as the members of a sorted set.

use rutile_resp::int_bytes;

use super::geo_search::{Form, search};
use super::prelude::*;
use super::sorted_set::zadd;
use crate::geohash::Point;
use crate::score;

pub const FAMILY: Family = Family { group: "geo", categories: Categories::GEO, commands: COMMANDS };

const TIES: &str = "With COUNT and without ANY, members at equal distances may come in another order, and others of them may make the count.";
const TIES_AND_POLYGON: &str = "With COUNT and without ANY, members at equal distances may come in another order, and others of them may make the count. BYPOLYGON is Valkey's: it takes no FROM option, and distances are in meters from the polygon's centre.";
const TIES_AND_STORE: &str = "Ties under COUNT fall as in GEOSEARCH. If STORE or STOREDIST is repeated, COMMAND GETKEYS names the last key, which is the one written, and not the first.";

const COMMANDS: &[Command] = &[
    Command::write("geoadd", -5, geoadd).keys(&[Keys::At(1, UPDATE)]).flags(GROWS)
        .about("key [NX | XX] [CH] longitude latitude member [longitude latitude member ...]", "Adds places to a sorted set, or moves them."),
    Command::read("geodist", -4, geodist).keys(&[Keys::At(1, READ)])
        .about("key member1 member2 [M | KM | FT | MI]", "Measures the distance between two places."),
    Command::read("geohash", -2, |call, args| describe(call, args, |point| point.map(Point::text).into())).keys(&[Keys::At(1, READ)])
        .about("key [member [member ...]]", "Gives the standard geohashes of places."),
    Command::read("geopos", -2, |call, args| describe(call, args, |point| point.map_or(Reply::NullArray, coordinates))).keys(&[Keys::At(1, READ)])
        .about("key [member [member ...]]", "Gives the longitudes and latitudes of places."),
    Command::write("georadius", -6, |call, args| search(call, args, Form::AroundPoint { may_store: true })).keys(&radius_keys(6)).flags(GROWS)
        .about("key longitude latitude radius <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC] [STORE key | STOREDIST key]", "An old form of GEOSEARCH and GEOSEARCHSTORE with FROMLONLAT and BYRADIUS.")
        .differs(TIES_AND_STORE),
    Command::read("georadius_ro", -6, |call, args| search(call, args, Form::AroundPoint { may_store: false })).keys(&[Keys::At(1, READ)])
        .about("key longitude latitude radius <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC]", "GEORADIUS without STORE.")
        .differs(TIES),
    Command::write("georadiusbymember", -5, |call, args| search(call, args, Form::AroundMember { may_store: true })).keys(&radius_keys(5)).flags(GROWS)
        .about("key member radius <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC] [STORE key | STOREDIST key]", "An old form of GEOSEARCH and GEOSEARCHSTORE with FROMMEMBER and BYRADIUS.")
        .differs(TIES_AND_STORE),
    Command::read("georadiusbymember_ro", -5, |call, args| search(call, args, Form::AroundMember { may_store: false })).keys(&[Keys::At(1, READ)])
        .about("key member radius <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC]", "GEORADIUSBYMEMBER without STORE.")
        .differs(TIES),
    Command::read("geosearch", -7, |call, args| search(call, args, Form::Search { stores: false })).keys(&[Keys::At(1, READ)])
        .about("key <<FROMMEMBER member | FROMLONLAT longitude latitude> <BYRADIUS radius <M | KM | FT | MI> | BYBOX width height <M | KM | FT | MI>> | BYPOLYGON num-vertices longitude latitude longitude latitude longitude latitude [longitude latitude ...]> [ASC | DESC] [COUNT count [ANY]] [WITHCOORD] [WITHDIST] [WITHHASH]", "Lists the places in a circle, a box or a polygon.")
        .differs(TIES_AND_POLYGON),
    Command::write("geosearchstore", -8, |call, args| search(call, args, Form::Search { stores: true })).keys(&[Keys::At(1, OVERWRITE), Keys::At(2, READ)]).flags(GROWS)
        .about("destination source <<FROMMEMBER member | FROMLONLAT longitude latitude> <BYRADIUS radius <M | KM | FT | MI> | BYBOX width height <M | KM | FT | MI>> | BYPOLYGON num-vertices longitude latitude longitude latitude longitude latitude [longitude latitude ...]> [ASC | DESC] [COUNT count [ANY]] [STOREDIST]", "Stores the places in a circle, a box or a polygon as a sorted set of their own.")
        .differs(TIES_AND_POLYGON),
];

/// The source, and the destinations among the options that start at `from`.
const fn radius_keys(from: usize) -> [Keys; 3] {
    [
        Keys::At(1, READ),
        Keys::GeoStore { keyword: "STORE", from, usage: OVERWRITE },
        Keys::GeoStore { keyword: "STOREDIST", from, usage: OVERWRITE },
    ]
}

pub fn parse_point(args: &mut Args) -> Result<Point> {
    let mut degrees = || score::parse(args.bytes()?).ok_or(Error::NOT_FLOAT);
    let (longitude, latitude) = (degrees()?, degrees()?);
    Some(Point { longitude, latitude }).filter(|point| point.is_on_map()).ok_or_else(|| {
        Error::other(format_args!("invalid longitude,latitude pair {longitude:.6},{latitude:.6}"))
    })
}

/// The meters in a unit. The mile is Redis's, which is four millimeters short.
pub fn parse_unit(args: &mut Args) -> Result<f64> {
    match args.word().as_deref() {
        Some(b"m") => Ok(1.0),
        Some(b"km") => Ok(1000.0),
        Some(b"ft") => Ok(0.3048),
        Some(b"mi") => Ok(1609.34),
        _ => Err(Error::other("unsupported unit provided. please use M, KM, FT, MI")),
    }
}

pub fn coordinates(point: Point) -> Reply {
    Reply::array([point.longitude, point.latitude].map(Reply::Double))
}

/// Formats a distance with four decimals. Redis scales before it rounds, which can change the last.
pub fn distance_text(distance: f64) -> Reply {
    let scaled = (distance * 10_000.0).round_ties_even() as u64;
    format!("{}.{:04}", scaled / 10_000, scaled % 10_000).into()
}

/// It is ZADD with other scores, down to its keyspace event.
fn geoadd(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let mut words = vec![args.bytes()?.clone()];
    let (mut only_new, mut only_existing) = (false, false);
    while let Some(word) = args.clone().word() {
        match &*word {
            b"nx" => only_new = true,
            b"xx" => only_existing = true,
            b"ch" => {}
            _ => break,
        }
        words.push(args.bytes()?.clone());
    }
    if !args.len().is_multiple_of(3) || (only_new && only_existing) {
        return Err(Error::SYNTAX);
    }
    while !args.is_empty() {
        words.extend([int_bytes(parse_point(args)?.score() as i64), args.bytes()?.clone()]);
    }
    zadd(call, &mut Args::new(args.command, &words))
}

fn locate(call: &mut Call, key: &Bytes, members: &[Bytes]) -> Result<Vec<Option<Point>>> {
    let set = call.sorted_set(key)?;
    set.prefetch(call.txn, members)?;
    members.iter().map(|member| Ok(set.score(call.txn, member)?.map(Point::of_score))).collect()
}

fn describe(call: &mut Call, args: &mut Args, reply: fn(Option<Point>) -> Reply) -> Result<Reply> {
    Ok(Reply::array(locate(call, args.bytes()?, args.rest())?.into_iter().map(reply)))
}

fn geodist(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (key, members) = (args.bytes()?, args.several(2).ok_or(Error::SYNTAX)?);
    let unit = match args.len() {
        0 => 1.0,
        1 => parse_unit(args)?,
        _ => return Err(Error::SYNTAX),
    };
    Ok(match locate(call, key, members)?[..] {
        [Some(from), Some(to)] => distance_text(from.meters_to(to) / unit),
        _ => Reply::Null,
    })
}
