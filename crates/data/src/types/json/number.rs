//! Numbers, and the arrays in which Redis packs them.
//!
//! Redis keeps an array of nothing but integers, or nothing but floats, in the narrowest machine type
//! that holds them all. Clients can tell: such floats print with fewer digits, and arithmetic on them
//! rounds to that type. So every array here has a [`Packing`], which changes as it would in Redis.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i64),
    /// Above `i64::MAX`.
    Unsigned(u64),
    /// Always finite.
    Float(f64),
}

impl Number {
    /// `None` beyond the ranges of both `i64` and `u64`.
    pub fn of_integer(value: i128) -> Option<Self> {
        let signed = i64::try_from(value).map(Self::Integer);
        signed.or_else(|_| u64::try_from(value).map(Self::Unsigned)).ok()
    }

    pub fn of_float(value: f64) -> Option<Self> {
        value.is_finite().then_some(Self::Float(value))
    }

    pub fn as_integer(self) -> Option<i128> {
        match self {
            Self::Integer(value) => Some(value.into()),
            Self::Unsigned(value) => Some(value.into()),
            Self::Float(_) => None,
        }
    }

    /// The nearest float.
    pub fn as_float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Unsigned(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Writes it as Redis does inside an array with this packing.
    pub fn write(self, packing: Packing, out: &mut Vec<u8>) {
        let (mut integer, mut float) = (itoa::Buffer::new(), ryu::Buffer::new());
        let text = match (self, packing) {
            (Self::Integer(value), _) => integer.format(value),
            (Self::Unsigned(value), _) => integer.format(value),
            (Self::Float(value), Packing::F32) => float.format(value as f32),
            (Self::Float(value), Packing::F16 | Packing::Bf16) => {
                float.format(packing.shorten(value))
            }
            (Self::Float(value), _) => float.format(value),
        };
        out.extend_from_slice(text.as_bytes());
    }
}

impl From<u64> for Number {
    fn from(value: u64) -> Self {
        i64::try_from(value).map_or(Self::Unsigned(value), Self::Integer)
    }
}

/// The numbers are part of the format. Integers and floats are each listed from the narrowest up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Packing {
    /// Any values, and also the packing of an empty array.
    #[default]
    Mixed = 0,
    I8 = 1,
    U8 = 2,
    I16 = 3,
    U16 = 4,
    I32 = 5,
    U32 = 6,
    I64 = 7,
    U64 = 8,
    F16 = 9,
    Bf16 = 10,
    F32 = 11,
    F64 = 12,
}

impl Packing {
    pub(super) const ALL: [Self; 13] = [
        Self::Mixed,
        Self::I8,
        Self::U8,
        Self::I16,
        Self::U16,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::U64,
        Self::F16,
        Self::Bf16,
        Self::F32,
        Self::F64,
    ];

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The bytes of one packed number.
    pub(super) fn width(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::Mixed => 8,
        }
    }

    /// The least and the greatest value, if it is a type of integers.
    pub(super) fn range(self) -> Option<(i128, i128)> {
        let count = 1i128 << (8 * self.width());
        match self {
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => Some((-count / 2, count / 2 - 1)),
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => Some((0, count - 1)),
            _ => None,
        }
    }

    /// The nearest float of this type, which may be infinite.
    pub fn round(self, value: f64) -> f64 {
        match self {
            // Going through `f32` gives the same result on every processor.
            Self::F16 => f16::from_f32(value as f32).to_f64(),
            Self::Bf16 => bf16::from_f64(value).to_f64(),
            Self::F32 => f64::from(value as f32),
            _ => value,
        }
    }

    /// Whether a value fits without loss. `None` stands for any value that is not a number.
    pub(super) fn holds(self, value: Option<Number>) -> bool {
        match (self, value) {
            (Self::Mixed, _) => true,
            (_, Some(Number::Float(float))) => self.is_float() && self.round(float) == float,
            _ => (self.range().zip(value.and_then(Number::as_integer)))
                .is_some_and(|((least, greatest), integer)| (least..=greatest).contains(&integer)),
        }
    }

    /// The packing after `value` has joined `len` other elements.
    pub(super) fn with(self, len: u64, value: Option<Number>) -> Self {
        if len > 0 && self.holds(value) {
            return self;
        }
        let Some(own) = value.and_then(|_| Self::narrowest(|it| it.holds(value))) else {
            return Self::Mixed;
        };
        let both = || Self::narrowest(|it| it.covers(self) && it.covers(own));
        if len == 0 { own } else { both().unwrap_or(Self::Mixed) }
    }

    fn narrowest(suits: impl Fn(Self) -> bool) -> Option<Self> {
        Self::ALL[1..].iter().copied().find(|packing| suits(*packing))
    }

    /// Whether it holds every value of `other`.
    fn covers(self, other: Self) -> bool {
        match (self.range(), other.range()) {
            (Some(own), Some(other)) => own.0 <= other.0 && own.1 >= other.1,
            (None, None) => self == other || self.width() > other.width(),
            _ => false,
        }
    }

    /// The number with the fewest digits that rounds to the same 16-bit float.
    fn shorten(self, value: f64) -> f64 {
        const MOST_DIGITS: i32 = 5;
        if value.fract() == 0.0 {
            return value;
        }
        let exponent = value.abs().log10().floor() as i32;
        let scales = (0..MOST_DIGITS).map(|decimals| 10f64.powi(decimals - exponent));
        let mut candidates = scales.map(|scale| (value * scale).round() / scale);
        candidates.find(|candidate| self.round(*candidate) == value).unwrap_or(value)
    }
}
