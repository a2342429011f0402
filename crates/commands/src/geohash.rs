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

/// Its edges are straight lines on a map of longitudes and latitudes, so none crosses the 180th
/// meridian. The last vertex joins the first.
pub struct Polygon(pub Vec<Point>);

impl Polygon {
    /// The point on the globe above the mean of the vertices in space.
    pub fn centre(&self) -> Point {
        let (mut x, mut y, mut z) = (0.0, 0.0, 0.0);
        for vertex in &self.0 {
            let (longitude, latitude) = (radians(vertex.longitude), radians(vertex.latitude));
            x += latitude.cos() * longitude.cos();
            y += latitude.cos() * longitude.sin();
            z += latitude.sin();
        }
        let [x, y, z] = [x, y, z].map(|sum| sum / self.0.len() as f64);
        Point {
            longitude: y.atan2(x) / RADIANS_PER_DEGREE,
            latitude: z.atan2((x * x + y * y).sqrt()) / RADIANS_PER_DEGREE,
        }
    }

    /// Whether a ray from the point towards the east crosses an odd number of edges.
    fn contains(&self, Point { longitude, latitude }: Point) -> bool {
        let previous = self.0.last().into_iter().chain(&self.0);
        let crossed = self.0.iter().zip(previous).filter(|(from, to)| {
            let (east, north) = (to.longitude - from.longitude, to.latitude - from.latitude);
            (from.latitude > latitude) != (to.latitude > latitude)
                && longitude < east * (latitude - from.latitude) / north + from.longitude
        });
        crossed.count() % 2 == 1
    }

    fn bounds(&self) -> (Range<f64>, Range<f64>) {
        let span = |degrees: fn(&Point) -> f64| {
            let all = || self.0.iter().map(degrees);
            all().fold(f64::INFINITY, f64::min)..all().fold(f64::NEG_INFINITY, f64::max)
        };
        (span(|vertex| vertex.longitude), span(|vertex| vertex.latitude))
    }

    /// The cells that meet its bounds, at the finest level at which those are at most three by three.
    fn score_ranges(&self) -> Vec<Range<u64>> {
        let (longitudes, latitudes) = self.bounds();
        let corners = |level| {
            let south_west = Point { longitude: longitudes.start, latitude: latitudes.start };
            let north_east = Point { longitude: longitudes.end, latitude: latitudes.end };
            (Cell::around(south_west, level), Cell::around(north_east, level))
        };
        let is_coarse =
            |(low, high): &(Cell, Cell)| high.column - low.column < 3 && high.row - low.row < 3;
        let (low, high) =
            (1..=FINEST_LEVEL).rev().map(corners).find(is_coarse).unwrap_or_else(|| corners(1));
        let column = |column| (low.row..=high.row).map(move |row| Cell { column, row, ..low });
        (low.column..=high.column).flat_map(column).map(Cell::scores).collect()
    }
}

pub enum Shape {
    Circle { radius: f64 },
    Box { width: f64, height: f64 },
    Polygon(Polygon),
}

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
            Shape::Polygon(ref polygon) => {
                polygon.contains(point).then(|| self.centre.meters_to(point))
            }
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

    /// How many times as much work as for a circle it takes to tell whether a point is inside.
    pub fn effort(&self) -> usize {
        const EDGES_PER_DISTANCE: usize = 32;
        match &self.shape {
            Shape::Polygon(polygon) => 1 + polygon.0.len() / EDGES_PER_DISTANCE,
            Shape::Circle { .. } | Shape::Box { .. } => 1,
        }
    }

    /// At most nine ranges, which do not overlap: a cell about as large as the area, and those of
    /// its neighbours that the area reaches.
    pub fn score_ranges(&self) -> Vec<Range<u64>> {
        // How far the area reaches to the east, to the north, and in any direction.
        let (east, north, reach) = match self.shape {
            Shape::Polygon(ref polygon) => return polygon.score_ranges(),
            Shape::Circle { radius } => (radius, radius, radius),
            Shape::Box { width, height } => {
                let (east, north) = (width / 2.0, height / 2.0);
                (east, north, (east * east + north * north).sqrt())
            }
        };
        let (longitudes, latitudes) = self.bounds(east, north);
        let mut home = Cell::around(self.centre, self.level(reach));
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
    fn bounds(&self, east: f64, north: f64) -> (Range<f64>, Range<f64>) {
        let Point { longitude, latitude } = self.centre;
        let arc = |size: f64| self.unit * size / EARTH_RADIUS_METERS;
        let along = arc(north) / RADIANS_PER_DEGREE;
        // A distance spans the most degrees on the side of the pole.
        let poleward = if latitude < 0.0 { latitude - along } else { latitude + along };
        let across = arc(east) / radians(poleward).cos() / RADIANS_PER_DEGREE;
        (longitude - across..longitude + across, latitude - along..latitude + along)
    }

    /// A first guess at the finest level at which nine cells cover the area.
    fn level(&self, reach: f64) -> u32 {
        let extent = self.unit * reach;
        if extent == 0.0 {
            return FINEST_LEVEL;
        }
        let doubled = std::iter::successors(Some(extent), |extent| Some(extent * 2.0));
        let doublings = doubled.take_while(|extent| *extent < HALF_MAP_METERS).count();
        let narrowings = NARROW_LATITUDES.iter().filter(|at| self.centre.latitude.abs() > **at);
        (doublings.saturating_sub(1 + narrowings.count()) as u32).clamp(1, FINEST_LEVEL)
    }
}
