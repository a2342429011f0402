//! Places as sorted-set scores, and the ranges of scores that cover an area.
//!
//! The map is halved 26 times in each direction. A score interleaves a cell's column and row, so
//! each coarser cell is one range of scores. Clients see the digits of every result, and the order
//! in which cells are searched, so the arithmetic is Redis's to the last rounding.

use std::ops::Range;

const FINEST_LEVEL: u32 = 26;
const MAX_LONGITUDE: f64 = 180.0;
/// Where the Web Mercator map ends.
const MAX_LATITUDE: f64 = 85.051_128_78;
/// Where the map of the textual geohash ends.
const POLE_LATITUDE: f64 = 90.0;
const EARTH_RADIUS_METERS: f64 = 6_372_797.560_856;
const HALF_MAP_METERS: f64 = 20_037_726.37;
const RADIANS_PER_DEGREE: f64 = std::f64::consts::PI / 180.0;
/// Cells narrow towards the poles, so a search goes up a level beyond each of these latitudes.
const NARROW_LATITUDES: [f64; 2] = [66.0, 80.0];

/// A cell and its neighbours as steps east and north, in the order of the search.
const NEIGHBOURHOOD: [(i32, i32); 9] =
    [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)];

#[derive(Clone, Copy, Debug, Default)]
pub struct Point {
    pub longitude: f64,
    pub latitude: f64,
}

impl Point {
    pub fn is_on_map(self) -> bool {
        self.longitude.abs() <= MAX_LONGITUDE && self.latitude.abs() <= MAX_LATITUDE
    }

    pub fn score(self) -> u64 {
        Cell::around(self, FINEST_LEVEL).code()
    }

    /// The middle of a score's cell. Any score has one, since ZADD can store any.
    pub fn of_score(score: f64) -> Self {
        // C leaves the outer cases open. These are x86-64's results.
        let code = match score {
            ..0.0 => score as i64 as u64,
            _ if score < u64::MAX as f64 => score as u64,
            _ => 0,
        };
        let cell = Cell { column: gather(code >> 1), row: gather(code), level: FINEST_LEVEL };
        let middle = |span: Range<f64>, max: f64| ((span.start + span.end) / 2.0).clamp(-max, max);
        Self {
            longitude: middle(cell.longitudes(), MAX_LONGITUDE),
            latitude: middle(cell.latitudes(), MAX_LATITUDE),
        }
    }

    /// The standard geohash. A score has bits for ten letters, and Redis adds a zero.
    pub fn text(self) -> String {
        const LETTERS: &[u8; 32] = b"0123456789bcdefghjkmnpqrstuvwxyz";
        let row = interval(self.latitude, POLE_LATITUDE, FINEST_LEVEL);
        let code = Cell { row, ..Cell::around(self, FINEST_LEVEL) }.code();
        let letter = |place: u32| LETTERS[(code >> (2 * FINEST_LEVEL - 5 * place)) as usize % 32];
        (1..=10).map(letter).chain([b'0']).map(char::from).collect()
    }

    /// Along a great circle, by the haversine formula.
    pub fn meters_to(self, other: Self) -> f64 {
        let half_sine = |from, to| ((radians(to) - radians(from)) / 2.0).sin();
        let across = half_sine(self.longitude, other.longitude);
        if across == 0.0 {
            return self.meters_to_parallel(other.latitude);
        }
        let along = half_sine(self.latitude, other.latitude);
        let cosines = radians(self.latitude).cos() * radians(other.latitude).cos();
        // Between antipodes, rounding can take the sine above one.
        let sine = (along * along + cosines * across * across).sqrt().min(1.0);
        2.0 * EARTH_RADIUS_METERS * sine.asin()
    }

    fn meters_to_parallel(self, latitude: f64) -> f64 {
        EARTH_RADIUS_METERS * (radians(latitude) - radians(self.latitude)).abs()
    }
}

fn radians(degrees: f64) -> f64 {
    degrees * RADIANS_PER_DEGREE
}

/// Which of the `2^level` parts of `-max..max` holds `degrees`. `max` itself is one beyond them.
fn interval(degrees: f64, max: f64, level: u32) -> u32 {
    ((degrees + max) / (2.0 * max) * f64::from(1u32 << level)) as u32
}

fn interval_span(interval: u32, max: f64, level: u32) -> Range<f64> {
    let edge = |interval: f64| interval / f64::from(1u32 << level) * (2.0 * max) - max;
    edge(interval.into())..edge(f64::from(interval) + 1.0)
}

/// Moves bit `n` to bit `2n`.
fn spread(bits: u32) -> u64 {
    (0..u32::BITS).fold(0, |code, n| code | (u64::from((bits >> n) & 1) << (2 * n)))
}

/// Moves bit `2n` to bit `n`.
fn gather(code: u64) -> u32 {
    (0..u32::BITS).fold(0, |bits, n| bits | (((code >> (2 * n)) as u32 & 1) << n))
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Cell {
    column: u32,
    row: u32,
    /// How often the map has been halved.
    level: u32,
}

impl Cell {
    fn around(point: Point, level: u32) -> Self {
        let column = interval(point.longitude, MAX_LONGITUDE, level);
        Self { column, row: interval(point.latitude, MAX_LATITUDE, level), level }
    }

    fn code(self) -> u64 {
        (spread(self.column) << 1) | spread(self.row)
    }

    fn scores(self) -> Range<u64> {
        let shift = 2 * (FINEST_LEVEL - self.level);
        self.code() << shift..(self.code() + 1) << shift
    }

    fn longitudes(self) -> Range<f64> {
        interval_span(self.column, MAX_LONGITUDE, self.level)
    }

    fn latitudes(self) -> Range<f64> {
        interval_span(self.row, MAX_LATITUDE, self.level)
    }

    /// A step over an edge of the map comes in at the other.
    fn moved(self, east: i32, north: i32) -> Self {
        let step = |interval: u32, by: i32| match by {
            0 => interval,
            _ => interval.wrapping_add_signed(by) % (1 << self.level),
        };
        Self { column: step(self.column, east), row: step(self.row, north), ..self }
    }
}

#[derive(Clone, Copy)]
pub enum Shape {
    Circle { radius: f64 },
    Box { width: f64, height: f64 },
}

#[derive(Clone, Copy)]
pub struct Area {
    pub centre: Point,
    pub shape: Shape,
    /// The meters in one unit of the shape's sizes.
    pub unit: f64,
}

impl Area {
    /// The meters from the centre to a point, if that is inside.
    pub fn meters_within(&self, point: Point) -> Option<f64> {
        match self.shape {
            Shape::Circle { radius } => {
                Some(self.centre.meters_to(point)).filter(|meters| *meters <= radius * self.unit)
            }
            Shape::Box { width, height } => {
                let abreast = Point { longitude: self.centre.longitude, ..point };
                let is_inside = point.meters_to_parallel(self.centre.latitude)
                    <= height * self.unit / 2.0
                    && point.meters_to(abreast) <= width * self.unit / 2.0;
                is_inside.then(|| self.centre.meters_to(point))
            }
        }
    }

    /// At most nine ranges, which do not overlap: a cell about as large as the area, and those of
    /// its neighbours that the area reaches.
    pub fn score_ranges(&self) -> Vec<Range<u64>> {
        let (longitudes, latitudes) = self.bounds();
        let mut home = Cell::around(self.centre, self.level());
        let falls_short = home.moved(0, 1).latitudes().end < latitudes.end
            || home.moved(0, -1).latitudes().start > latitudes.start
            || home.moved(1, 0).longitudes().end < longitudes.end
            || home.moved(-1, 0).longitudes().start > longitudes.start;
        if falls_short && home.level > 1 {
            home = Cell::around(self.centre, home.level - 1);
        }
        let stays_within = |step: i32, cell: Range<f64>, area: &Range<f64>| {
            (step < 0 && cell.start < area.start) || (step > 0 && cell.end > area.end)
        };
        let is_needed = |&(east, north): &(i32, i32)| {
            home.level == 1
                || !(stays_within(east, home.longitudes(), &longitudes)
                    || stays_within(north, home.latitudes(), &latitudes))
        };
        let steps = NEIGHBOURHOOD.into_iter().filter(is_needed);
        let mut ranges: Vec<_> =
            steps.map(|(east, north)| home.moved(east, north).scores()).collect();
        // At the top level, opposite steps lead to the same cell.
        ranges.dedup();
        ranges
    }

    /// The longitudes and latitudes that the area spans. They may lie off the map, or be NaN.
    fn bounds(&self) -> (Range<f64>, Range<f64>) {
        let (east, north) = match self.shape {
            Shape::Circle { radius } => (radius, radius),
            Shape::Box { width, height } => (width / 2.0, height / 2.0),
        };
        let Point { longitude, latitude } = self.centre;
        let arc = |size: f64| self.unit * size / EARTH_RADIUS_METERS;
        let along = arc(north) / RADIANS_PER_DEGREE;
        // A distance spans the most degrees on the side of the pole.
        let poleward = if latitude < 0.0 { latitude - along } else { latitude + along };
        let across = arc(east) / radians(poleward).cos() / RADIANS_PER_DEGREE;
        (longitude - across..longitude + across, latitude - along..latitude + along)
    }

    /// A first guess at the finest level at which nine cells cover the area.
    fn level(&self) -> u32 {
        let extent = self.unit
            * match self.shape {
                Shape::Circle { radius } => radius,
                Shape::Box { width, height } => {
                    ((width / 2.0) * (width / 2.0) + (height / 2.0) * (height / 2.0)).sqrt()
                }
            };
        if extent == 0.0 {
            return FINEST_LEVEL;
        }
        let doubled = std::iter::successors(Some(extent), |extent| Some(extent * 2.0));
        let doublings = doubled.take_while(|extent| *extent < HALF_MAP_METERS).count();
        let narrowings = NARROW_LATITUDES.iter().filter(|at| self.centre.latitude.abs() > **at);
        (doublings.saturating_sub(1 + narrowings.count()) as u32).clamp(1, FINEST_LEVEL)
    }
}
