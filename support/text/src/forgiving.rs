//! Takes a number or a boolean in quotes, one value for a list, and a choice in any letter case, wherever the type that
//! is being read wants one.
//!
//! It wraps TOML's own reader, so errors keep their places. Text that is wanted as text is never changed.

use std::fmt;

use serde::de::value::{
    BoolDeserializer, F64Deserializer, I64Deserializer, MapAccessDeserializer, StrDeserializer, U64Deserializer,
};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// Wraps a deserializer, and each seed, list and table that is met below it.
pub(crate) struct Forgiving<T>(pub T);

/// Visits any value as it is, and forgives what is inside it.
struct Nested<V>(V);

/// Visits a number or a boolean, which may be in quotes.
struct Scalar<V> {
    visitor: V,
    wanted: Wanted,
}

enum Wanted {
    Number,
    Boolean,
}

/// Visits a list, or one value that stands for a list of itself.
struct List<V>(V);

/// Visits the name of one of `variants`, in any letter case.
struct Choice<V> {
    visitor: V,
    variants: &'static [&'static str],
}

/// The items of a list of one.
struct One<D>(Option<D>);

macro_rules! scalars {
    ($wanted:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.0.deserialize_any(Scalar { visitor, wanted: Wanted::$wanted })
        }
    )*};
}

macro_rules! unchanged {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.0.$method(visitor)
        }
    )*};
}

macro_rules! nested {
    ($($method:ident($($argument:ident: $kind:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $kind,)* visitor: V) -> Result<V::Value, D::Error> {
            self.0.$method($($argument,)* Nested(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Forgiving<D> {
    type Error = D::Error;

    scalars! { Boolean: deserialize_bool }
    scalars! { Number: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_f32 }
    scalars! { Number: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_f64 }
    unchanged! { deserialize_char deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf }
    unchanged! { deserialize_unit deserialize_identifier deserialize_ignored_any }
    nested! {
        deserialize_any()
        deserialize_option()
        deserialize_map()
        deserialize_tuple(length: usize)
        deserialize_unit_struct(name: &'static str)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, length: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.0.deserialize_any(List(visitor))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.0.deserialize_any(Choice { visitor, variants })
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Forgiving<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(Forgiving(from))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Forgiving<A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(Forgiving(seed))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Forgiving<A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.0.next_key_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(Forgiving(seed))
    }
}

impl<'de, D: Deserializer<'de>> SeqAccess<'de> for One<D> {
    type Error = D::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, D::Error> {
        self.0.take().map(|item| seed.deserialize(Forgiving(item))).transpose()
    }
}

macro_rules! passed_to {
    ($field:tt: $($method:ident($kind:ty))*) => {$(
        fn $method<E: Error>(self, value: $kind) -> Result<V::Value, E> {
            self.$field.$method(value)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Nested<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    passed_to! { 0: visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_i128(i128) visit_u128(u128) visit_f64(f64) }
    passed_to! { 0: visit_str(&str) visit_borrowed_str(&'de str) visit_string(String) }

    fn visit_some<D: Deserializer<'de>>(self, from: D) -> Result<V::Value, D::Error> {
        self.0.visit_some(Forgiving(from))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<V::Value, D::Error> {
        self.0.visit_newtype_struct(Forgiving(from))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.0.visit_seq(Forgiving(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(Forgiving(entries))
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Scalar<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.visitor.expecting(f)
    }

    passed_to! { visitor: visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) }

    fn visit_str<E: Error>(self, text: &str) -> Result<V::Value, E> {
        let word = text.trim();
        match self.wanted {
            Wanted::Boolean => {
                if let Ok(value) = word.to_ascii_lowercase().parse::<bool>() {
                    return self.visitor.visit_bool(value);
                }
            }
            Wanted::Number => {
                if let Ok(value) = word.parse::<i64>() {
                    return self.visitor.visit_i64(value);
                }
                if let Some(value) = word.parse::<f64>().ok().filter(|value| value.is_finite()) {
                    return self.visitor.visit_f64(value);
                }
            }
        }
        self.visitor.visit_str(text)
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Choice<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "one of {:?}", self.variants)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<V::Value, E> {
        let known = self.variants.iter().copied().find(|name| name.eq_ignore_ascii_case(text.trim()));
        self.visitor.visit_enum(StrDeserializer::<E>::new(known.unwrap_or(text)))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.visitor.visit_enum(MapAccessDeserializer::new(Forgiving(entries)))
    }
}

macro_rules! lists_of_one {
    ($($method:ident($kind:ty) $item:ident)*) => {$(
        fn $method<E: Error>(self, value: $kind) -> Result<V::Value, E> {
            self.0.visit_seq(One(Some($item::<E>::new(value))))
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for List<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    lists_of_one! {
        visit_bool(bool) BoolDeserializer
        visit_i64(i64) I64Deserializer
        visit_u64(u64) U64Deserializer
        visit_f64(f64) F64Deserializer
        visit_str(&str) StrDeserializer
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.0.visit_seq(Forgiving(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.0.visit_seq(One(Some(MapAccessDeserializer::new(entries))))
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use crate::settings::parse;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Sample {
        port: Option<u16>,
        ratio: f64,
        on: bool,
        name: String,
        names: Vec<String>,
        sizes: Vec<u32>,
        checks: Vec<Sample>,
        severity: Option<Severity>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Severity {
        Fault,
        Fatal,
    }

    fn read(text: &str) -> Result<Sample, String> {
        parse(text.as_bytes(), &[]).map_err(|error| error.0)
    }

    #[test]
    fn quotes_and_single_values_read_like_the_clean_form() {
        let clean = read("port = 7\nratio = 0.5\non = true\nnames = ['1']\nsizes = [2]\n[[checks]]\nsizes = [3, 4]");
        let typed =
            read("port = ' 7'\nratio = '0.5'\non = 'True'\nnames = '1'\nsizes = '2'\n[checks]\nsizes = ['3', 4]");
        assert_eq!(typed.unwrap(), clean.unwrap());
        assert_eq!(read("sizes = 2").unwrap().sizes, [2]);
        assert_eq!(read("name = '007'").unwrap().name, "007");
        assert_eq!(read("[checks]\nseverity = 'FATAL '").unwrap().checks[0].severity, Some(Severity::Fatal));
    }

    #[test]
    fn what_is_still_wrong_is_named_with_its_line() {
        for (text, expected) in [
            ("\nport = '70000'", "line 2 (port): invalid value: integer `70000`"),
            ("\nport = 'two'", "line 2 (port): invalid type: string \"two\""),
            ("\nratio = 'nan'", "line 2 (ratio): invalid type: string"),
            ("\non = 'maybe'", "line 2 (on): invalid type: string"),
            ("\nnames = 3", "line 2 (names): invalid type: integer"),
            ("\nseverity = 'Grave'", "line 2 (severity): unknown variant `Grave`, expected `fault` or `fatal`"),
            ("[checks]\nprot = 1", "line 2 (prot): unknown field"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
