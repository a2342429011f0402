//! Reads JSON text. Redis uses `serde_json` too, so the errors and the rounding of floats are the same.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::builder::{Builder, Open};
use super::node::{Node, View};
use super::number::{Number, Packing};

impl Node {
    /// With `floats`, arrays that start with a number have their numbers rounded to that type.
    pub fn parse(text: &str, floats: Option<Packing>) -> Result<Self, serde_json::Error> {
        let mut builder = Builder::with_capacity(text.len() + size_of::<f64>());
        let mut parser = serde_json::Deserializer::from_str(text);
        if let Some(number) = (Value { builder: &mut builder, floats }).deserialize(&mut parser)? {
            builder.add(View::Number(number));
        }
        parser.end().map(|()| builder.finish())
    }
}

/// Adds any value but a number to the builder. A number is returned, since its array may round it.
struct Value<'b> {
    builder: &'b mut Builder,
    floats: Option<Packing>,
}

impl Value<'_> {
    fn inner(&mut self) -> Value<'_> {
        Value { builder: self.builder, floats: self.floats }
    }

    fn add<E>(self, scalar: View) -> Result<Option<Number>, E> {
        self.builder.add(scalar);
        Ok(None)
    }
}

impl<'de> DeserializeSeed<'de> for Value<'_> {
    type Value = Option<Number>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Value<'_> {
    type Value = Option<Number>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        self.add(View::Null)
    }

    fn visit_bool<E>(self, truth: bool) -> Result<Self::Value, E> {
        self.add(View::Bool(truth))
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        self.add(View::String(text.as_bytes()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self::Value, E> {
        Ok(Some(Number::Integer(value)))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self::Value, E> {
        Ok(Some(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Self::Value, E> {
        Ok(Some(Number::Float(value)))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<Self::Value, A::Error> {
        let mut array = self.builder.open();
        while let Some(mut element) = elements.next_element_seed(self.inner())? {
            let floats = self.floats.filter(|floats| array.len == 0 || array.packing == *floats);
            if let Some((number, floats)) = element.zip(floats) {
                element = Some(rounded(number, floats)?);
                array.packing = floats;
                array.len += 1;
            } else {
                array.count_element(element);
            }
            element.into_iter().for_each(|number| self.builder.add(View::Number(number)));
        }
        self.builder.close_array(array);
        Ok(None)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self::Value, A::Error> {
        let mut object = self.builder.open();
        while members.next_key_seed(Name(self.builder, &mut object))?.is_some() {
            if let Some(number) = members.next_value_seed(self.inner())? {
                self.builder.add(View::Number(number));
            }
        }
        self.builder.close_object(object);
        Ok(None)
    }
}

fn rounded<E: de::Error>(number: Number, floats: Packing) -> Result<Number, E> {
    let value = match floats {
        Packing::F64 => number.as_float(),
        _ => floats.round(Packing::F32.round(number.as_float())),
    };
    let name = || format!("{floats:?}").to_uppercase();
    Number::of_float(value).ok_or_else(|| E::custom(format!("value out of range for {}", name())))
}

/// Adds the name of an object's member to the builder.
struct Name<'b>(&'b mut Builder, &'b mut Open);

impl<'de> DeserializeSeed<'de> for Name<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for Name<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<(), E> {
        self.0.name(self.1, name);
        Ok(())
    }
}
