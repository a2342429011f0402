//! GEOSEARCH, GEOSEARCHSTORE and their old forms, which read only the cells around an area.

use rutile_data::{Direction, ScoreEdge, Scored, SortedSet};

use super::geo::{coordinates, distance_text, parse_point, parse_unit};
use super::prelude::*;
use crate::geohash::{Area, Point, Polygon, Shape};
use crate::score;

/// The most members read at a time.
const MAX_BATCH: usize = 1024;
/// A search with ANY may end at any member, and so reads as few as this at a time.
const MIN_BATCH: usize = 64;
/// Measuring the distance to this many members is a unit of work.
const MEMBERS_PER_WORK: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    AroundPoint { may_store: bool },
    AroundMember { may_store: bool },
    Search { stores: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    NearestFirst,
    FarthestFirst,
}

#[derive(Default)]
struct Options<'a> {
    order: Option<Order>,
    count: Option<usize>,
    /// The first members found will do for the count.
    any: bool,
    with_distance: bool,
    with_score: bool,
    with_coordinates: bool,
    destination: Option<&'a Bytes>,
    stores_distance: bool,
}

struct Hit {
    member: Bytes,
    score: f64,
    meters: f64,
}

pub fn search(call: &mut Call, args: &mut Args, form: Form) -> Result<Reply> {
    let destination = (form == Form::Search { stores: true }).then(|| args.bytes()).transpose()?;
    let key = args.bytes()?;
    let set = call.reading(true, |call| call.sorted_set(key))?;
    let mut options = Options { destination, ..Options::default() };
    let area = options.parse(call, args, &set, form)?;
    let hits = options.find(call, &set, &area)?;
    let Some(destination) = options.destination else {
        return Ok(Reply::array(hits.into_iter().map(|hit| options.reply(hit, &area))));
    };
    let (count, mut entry) = (hits.len(), call.entry(destination)?);
    if hits.is_empty() {
        if entry.delete(call.txn)? {
            call.notify(EventClass::GENERIC, "del", destination);
        }
        return Ok(count.into());
    }
    let scored = hits.into_iter().map(|Hit { member, score, meters }| Scored {
        member,
        score: if options.stores_distance { meters / area.unit } else { score },
    });
    let mut members: Vec<_> = scored.collect();
    // No score here is below zero, and the two zeros are equal.
    members.sort_unstable_by(|a, b| {
        a.score.abs().total_cmp(&b.score.abs()).then_with(|| a.member.cmp(&b.member))
    });
    let old = entry.kind();
    let mut target = SortedSet::replacing(entry);
    target.fill(call.txn, &members)?;
    target.save(call.txn)?;
    let event =
        if matches!(form, Form::Search { .. }) { "geosearchstore" } else { "georadiusstore" };
    call.notify_overwritten(destination, old, Some(Kind::SORTED_SET));
    call.notify(EventClass::SORTED_SET, event, destination);
    Ok(count.into())
}

/// In a missing key any member will do, since nothing will be found around it.
fn parse_member(call: &mut Call, args: &mut Args, set: &SortedSet) -> Result<Point> {
    match set.score(call.txn, args.bytes()?)? {
        Some(score) => Ok(Point::of_score(score)),
        None if set.is_empty() => Ok(Point::default()),
        None => Err(Error::other("could not decode requested zset member")),
    }
}

fn parse_size(args: &mut Args, name: &str) -> Result<f64> {
    score::parse(args.bytes()?).ok_or_else(|| Error::other(format_args!("need numeric {name}")))
}

/// A shape, and the meters in its unit.
type Extent = (Shape, f64);

fn parse_circle(args: &mut Args) -> Result<Extent> {
    let radius = parse_size(args, "radius")?;
    if radius < 0.0 {
        return Err(Error::other("radius cannot be negative"));
    }
    Ok((Shape::Circle { radius }, parse_unit(args)?))
}

fn parse_box(args: &mut Args) -> Result<Extent> {
    let (width, height) = (parse_size(args, "width")?, parse_size(args, "height")?);
    if width < 0.0 || height < 0.0 {
        return Err(Error::other("height or width cannot be negative"));
    }
    Ok((Shape::Box { width, height }, parse_unit(args)?))
}

fn parse_polygon(args: &mut Args) -> Result<Polygon> {
    let count = args.int().map_err(|_| Error::other("invalid number of vertices"))?;
    if count < 3 || count as usize > args.len() / 2 {
        return Err(Error::other("GEOSEARCH BYPOLYGON must have at least 3 vertices"));
    }
    (0..count).map(|_| parse_point(args)).collect::<Result<_>>().map(Polygon)
}

impl<'a> Options<'a> {
    /// Parses all that follows the key. Of an option that is repeated, the last counts.
    fn parse(
        &mut self,
        call: &mut Call,
        args: &mut Args<'a>,
        set: &SortedSet,
        form: Form,
    ) -> Result<Area> {
        let (mut point, mut member, mut circle, mut rectangle) = (None, None, None, None);
        let (is_search, may_store) = match form {
            Form::Search { .. } => (true, false),
            Form::AroundPoint { may_store } => {
                (point, circle) = (Some(parse_point(args)?), Some(parse_circle(args)?));
                (false, may_store)
            }
            // For a missing key, Redis does not look at the radius.
            Form::AroundMember { may_store } if set.is_empty() => {
                args.several(3);
                (member, circle) =
                    (Some(Point::default()), Some((Shape::Circle { radius: 0.0 }, 1.0)));
                (false, may_store)
            }
            Form::AroundMember { may_store } => {
                (member, circle) =
                    (Some(parse_member(call, args, set)?), Some(parse_circle(args)?));
                (false, may_store)
            }
        };
        let mut polygon = None;
        while let Some(word) = args.word() {
            // A polygon is its own centre and shape, so it goes with no other.
            let takes_place = is_search && polygon.is_none();
            let takes_polygon =
                is_search && point.or(member).is_none() && circle.is_none() && rectangle.is_none();
            match (&*word, args.len()) {
                (b"withdist", _) => self.with_distance = true,
                (b"withhash", _) => self.with_score = true,
                (b"withcoord", _) => self.with_coordinates = true,
                (b"any", _) => self.any = true,
                (b"asc", _) => self.order = Some(Order::NearestFirst),
                (b"desc", _) => self.order = Some(Order::FarthestFirst),
                (b"count", 1..) => match args.int()? {
                    count @ 1.. => self.count = Some(count as usize),
                    _ => return Err(Error::other("COUNT must be > 0")),
                },
                (b"store" | b"storedist", 1..) if may_store => {
                    self.destination = Some(args.bytes()?);
                    self.stores_distance = &*word == b"storedist";
                }
                (b"storedist", _) if form == (Form::Search { stores: true }) => {
                    self.stores_distance = true;
                }
                (b"frommember", 1..) if takes_place && point.is_none() => {
                    member = Some(parse_member(call, args, set)?);
                }
                (b"fromlonlat", 2..) if takes_place && member.is_none() => {
                    point = Some(parse_point(args)?);
                }
                (b"byradius", 2..) if takes_place && rectangle.is_none() => {
                    circle = Some(parse_circle(args)?);
                }
                (b"bybox", 3..) if takes_place && circle.is_none() => {
                    rectangle = Some(parse_box(args)?);
                }
                (b"bypolygon", 2..) if takes_polygon => polygon = Some(parse_polygon(args)?),
                _ => return Err(Error::SYNTAX),
            }
        }
        if self.destination.is_some() && self.has_details() {
            let what = if is_search { "GEOSEARCHSTORE" } else { "STORE option in GEORADIUS" };
            return Err(Error::other(format_args!(
                "{what} is not compatible with WITHDIST, WITHHASH and WITHCOORD options"
            )));
        }
        let missing = |choice: &str| {
            Error::quoting(
                &format!("exactly one of {choice} can be specified for "),
                args.spelling,
                "",
            )
        };
        let centre = point.or(member).or_else(|| polygon.as_ref().map(Polygon::centre));
        let centre = centre.ok_or_else(|| missing("FROMMEMBER or FROMLONLAT"))?;
        let extent = circle.or(rectangle).or(polygon.map(|it| (Shape::Polygon(it), 1.0)));
        let (shape, unit) = extent.ok_or_else(|| missing("BYRADIUS and BYBOX"))?;
        match (self.count, self.any) {
            (None, true) => return Err(Error::other("the ANY argument requires COUNT argument")),
            (Some(_), false) => self.order = self.order.or(Some(Order::NearestFirst)),
            _ => {}
        }
        Ok(Area { centre, shape, unit })
    }

    fn has_details(&self) -> bool {
        self.with_distance || self.with_score || self.with_coordinates
    }

    /// With a count, this holds no more than twice that and two batches, however large the area.
    fn find(&self, call: &mut Call, set: &SortedSet, area: &Area) -> Result<Vec<Hit>> {
        let edges = |scores: std::ops::Range<u64>| {
            [scores.start, scores.end].map(|score| ScoreEdge::Before(score as f64))
        };
        let cells: Vec<_> = area.score_ranges().into_iter().map(edges).collect();
        set.prefetch_edges(call.txn, cells.as_flattened())?;
        let count = self.count.unwrap_or(usize::MAX);
        let batch_len = if self.any { count.clamp(MIN_BATCH, MAX_BATCH) } else { MAX_BATCH };
        let mut hits = Vec::new();
        'cells: for cell in cells {
            let ranks = set.ranks_by_score(call.txn, cell)?;
            for start in ranks.clone().step_by(batch_len) {
                let end = ranks.end.min(start + batch_len as u64);
                let batch = set.range(call.txn, start..end, Direction::Forward)?;
                call.txn.charge((batch.len() * area.effort() / MEMBERS_PER_WORK) as u64)?;
                hits.extend(batch.into_iter().filter_map(|Scored { member, score }| {
                    Some(Hit { member, score, meters: area.meters_within(Point::of_score(score))? })
                }));
                if self.any && hits.len() >= count {
                    hits.truncate(count);
                    break 'cells;
                }
                if hits.len() / 2 >= count.max(MAX_BATCH / 2) {
                    self.keep_best(&mut hits);
                }
            }
        }
        self.keep_best(&mut hits);
        Ok(hits)
    }

    /// Members at equal distances stay in the order in which they were found.
    fn keep_best(&self, hits: &mut Vec<Hit>) {
        match self.order {
            Some(Order::NearestFirst) => hits.sort_by(|a, b| a.meters.total_cmp(&b.meters)),
            Some(Order::FarthestFirst) => hits.sort_by(|a, b| b.meters.total_cmp(&a.meters)),
            None => {}
        }
        hits.truncate(self.count.unwrap_or(usize::MAX));
    }

    fn reply(&self, hit: Hit, area: &Area) -> Reply {
        if !self.has_details() {
            return hit.member.into();
        }
        let parts = [
            Some(hit.member.into()),
            self.with_distance.then(|| distance_text(hit.meters / area.unit)),
            self.with_score.then_some(Reply::Integer(hit.score as i64)),
            self.with_coordinates.then(|| coordinates(Point::of_score(hit.score))),
        ];
        Reply::array(parts.into_iter().flatten())
    }
}
