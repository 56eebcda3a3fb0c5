//! Bounds the time and the stack that decoding takes, whatever the bytes claim.
//!
//! A message's length bounds neither: a few bytes can claim endless items that take no bytes, and
//! each byte can open another level of a recursive type. postcard has no limits of its own, so
//! [`Bounded`] stands between it and the type at every level.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

/// How many more items than bytes the sequences and maps of a message may have.
const EMPTY_ITEMS: usize = 1 << 20;
/// How much stack decoding may take. It is a quarter of what Rust and tokio give a thread.
const STACK: usize = 512 << 10;
/// This many levels may take any amount, since a large type is not the message's fault.
const SHALLOW: u32 = 16;

/// What is left for one message.
pub(super) struct Bounds {
    items: Cell<usize>,
    stack_start: usize,
    /// postcard's errors carry no words.
    exceeded: Cell<Option<&'static str>>,
}

impl Bounds {
    pub fn new(len: usize) -> Self {
        let items = Cell::new(len + EMPTY_ITEMS);
        Self { items, stack_start: stack_position(), exceeded: Cell::new(None) }
    }

    pub fn on<T>(&self, inner: T) -> Bounded<'_, T> {
        Bounded { inner, level: Level { bounds: self, depth: 0, is_counted: false } }
    }

    /// Why the message was refused, if it was.
    pub fn exceeded(&self) -> Option<&'static str> {
        self.exceeded.get()
    }

    #[cold]
    fn refuse<E: de::Error>(&self, reason: &'static str) -> E {
        self.exceeded.set(Some(reason));
        E::custom(reason)
    }
}

#[inline]
fn stack_position() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

#[derive(Clone, Copy)]
struct Level<'a> {
    bounds: &'a Bounds,
    depth: u32,
    /// Whether the message says how many items this level has. Otherwise the type does.
    is_counted: bool,
}

impl<'a> Level<'a> {
    #[inline]
    fn on<T>(self, inner: T) -> Bounded<'a, T> {
        Bounded { inner, level: self }
    }

    #[inline]
    fn deeper<E: de::Error>(self, is_counted: bool) -> Result<Self, E> {
        if self.depth > SHALLOW && self.bounds.stack_start.abs_diff(stack_position()) > STACK {
            return Err(self.bounds.refuse("it nests too deeply"));
        }
        Ok(Self { depth: self.depth + 1, is_counted, ..self })
    }

    #[inline]
    fn count<T, E: de::Error>(self, item: Option<T>) -> Result<Option<T>, E> {
        if self.is_counted && item.is_some() {
            let left = self.bounds.items.get().checked_sub(1);
            self.bounds
                .items
                .set(left.ok_or_else(|| self.bounds.refuse("it claims an absurd length"))?);
        }
        Ok(item)
    }

    /// A type may allocate for all that it is promised.
    #[inline]
    fn credible(self, hint: Option<usize>) -> Option<usize> {
        hint.filter(|&len| len <= self.bounds.items.get())
    }
}

/// One of serde's parties to a decoding, whose calls it passes on within the bounds.
pub(super) struct Bounded<'a, T> {
    inner: T,
    level: Level<'a>,
}

/// Writes a method for each kind of value that holds no other.
macro_rules! leaves {
    ($($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method(visitor)
        }
    )*};
}

/// Writes a method for each kind that does, and says whether its items are counted.
macro_rules! nests {
    ($($method:ident($($name:ident: $type:ty),*) $is_counted:literal;)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(
            self,
            $($name: $type,)*
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            self.inner.$method($($name,)* self.level.deeper::<Self::Error>($is_counted)?.on(visitor))
        }
    )*};
}

type Name = &'static str;
type Names = &'static [Name];

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Bounded<'_, D> {
    type Error = D::Error;

    // postcard refuses the first three.
    leaves! {
        deserialize_any deserialize_ignored_any deserialize_identifier
        deserialize_unit deserialize_bool deserialize_f32 deserialize_f64
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_char deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf
    }

    nests! {
        deserialize_seq() true;
        deserialize_map() true;
        deserialize_option() false;
        deserialize_tuple(len: usize) false;
        deserialize_unit_struct(name: Name) false;
        deserialize_newtype_struct(name: Name) false;
        deserialize_tuple_struct(name: Name, len: usize) false;
        deserialize_struct(name: Name, fields: Names) false;
        deserialize_enum(name: Name, variants: Names) false;
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

/// It has what postcard may call for the kinds that nest.
impl<'de, V: Visitor<'de>> Visitor<'de> for Bounded<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_unit<E: de::Error>(self) -> Result<V::Value, E> {
        self.inner.visit_unit()
    }

    fn visit_none<E: de::Error>(self) -> Result<V::Value, E> {
        self.inner.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, input: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(self.level.on(input))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, input: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.level.on(input))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(self.level.on(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(self.level.on(entries))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.level.on(variant))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Bounded<'_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.level.on(input))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.level.count(self.inner.next_element_seed(self.level.on(seed))?)
    }

    fn size_hint(&self) -> Option<usize> {
        self.level.credible(self.inner.size_hint())
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.level.count(self.inner.next_key_seed(self.level.on(seed))?)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.level.on(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.level.credible(self.inner.size_hint())
    }
}

impl<'de, 'a, A: EnumAccess<'de>> EnumAccess<'de> for Bounded<'a, A> {
    type Error = A::Error;
    type Variant = Bounded<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        self.inner.variant_seed(seed).map(|(which, rest)| (which, self.level.on(rest)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Bounded<'_, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.level.on(seed))
    }

    nests! {
        tuple_variant(len: usize) false;
        struct_variant(fields: Names) false;
    }
}
