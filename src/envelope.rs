//! What a message is matched by: who sent it, in which context, under which tag.
#![forbid(unsafe_code)]

use std::fmt;

/// A process of the job, or of a [`Group`](crate::Group), counted from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub u32);

impl Rank {
    /// The rank as an index into a table with one entry for each rank.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The label that a sender puts on a message. All 64 bits are the program's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The tags that a receive accepts. A [`Tag`] converts into the set of just that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tags {
    value: u64,
    mask: u64,
}

impl Tags {
    /// Every tag.
    pub const ANY: Self = Self { value: 0, mask: 0 };

    /// The tags that agree with `tag` in the bits set in `mask`.
    #[inline]
    pub const fn masked(tag: Tag, mask: u64) -> Self {
        Self { value: tag.0 & mask, mask }
    }

    /// Whether `tag` is one of these.
    #[inline]
    pub const fn contains(self, tag: Tag) -> bool {
        tag.0 & self.mask == self.value
    }

    #[inline]
    pub(crate) const fn mask(self) -> u64 {
        self.mask
    }
}

impl From<Tag> for Tags {
    #[inline]
    fn from(tag: Tag) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

impl fmt::Display for Tags {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mask {
            0 => write!(f, "any tag"),
            u64::MAX => write!(f, "tag {}", self.value),
            mask => write!(f, "tag {:#x} under mask {mask:#x}", self.value),
        }
    }
}

/// What a finished operation carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The sender, by its rank in the group that the operation named.
    pub source: Rank,
    /// The message's tag.
    pub tag: Tag,
    /// The message's length in bytes.
    pub len: usize,
}

impl Status {
    /// The message's length in items of type `T`.
    pub const fn count<T>(&self) -> usize {
        match self.len.checked_div(size_of::<T>()) {
            Some(count) => count,
            None => 0,
        }
    }
}

/// A space of messages that no receive of another context matches. It fits in 56 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Context(pub u64);

impl Context {
    pub const WORLD: Self = Self(0);
    /// Every node's own group. No two of them share a rank.
    pub const NODE: Self = Self(2);
    /// The agreements of `shrink`, in every group. No revocation reaches it.
    pub const AGREEMENTS: Self = Self(5);
    const COLLECTIVE: u64 = 1;
    const SERIAL_SHIFT: u32 = 1;
    const FOUNDER_SHIFT: u32 = 35;
    /// Marks the contexts that C programs name. A generation may lie between it and the number.
    const NUMBERED: u64 = 1 << 55;
    #[cfg(feature = "capi")]
    const GENERATION_SHIFT: u32 = 33;
    /// Past the 56 bits that a frame carries, so no peer can send into it.
    const CLAIMED: u64 = 1 << 63;

    /// The most ranks that a job may have. A bit for each must fit in one start-up value.
    pub const MAX_RANKS: u32 = 100_000;

    /// The `serial`th context that `founder` makes. No two ranks can make the same one, so none
    /// is ever negotiated or reused.
    pub fn founded(founder: Rank, serial: u64) -> Option<Self> {
        let serial = (serial + 2) << Self::SERIAL_SHIFT;
        let founder = u64::from(founder.0) << Self::FOUNDER_SHIFT;
        (serial >> Self::FOUNDER_SHIFT == 0).then_some(Self(founder | serial))
    }

    /// The context that a C program knows by `number`. Its zero is the world.
    #[cfg(feature = "capi")]
    #[inline]
    pub fn numbered(number: u32) -> Self {
        if number == 0 { Self::WORLD } else { Self(Self::NUMBERED | u64::from(number) << 1) }
    }

    /// The context of a group that a C program has named. The generation's low 22 bits count.
    #[cfg(feature = "capi")]
    pub fn of_named_group(number: u32, generation: u32) -> Self {
        let generation = (u64::from(generation) << Self::GENERATION_SHIFT) % Self::NUMBERED;
        Self(Self::NUMBERED | generation | u64::from(number) << 1)
    }

    pub fn is_founded(self) -> bool {
        self > Self::AGREEMENTS && self.0 < Self::NUMBERED
    }

    pub fn is_numbered(self) -> bool {
        self.0 & (Self::NUMBERED | Self::CLAIMED) == Self::NUMBERED
    }

    /// The number that a C program has given this context, or the group whose collectives use it.
    #[cfg(feature = "capi")]
    pub fn number(self) -> Option<u32> {
        (self.is_numbered() || self == Self::WORLD).then_some((self.0 >> 1) as u32)
    }

    /// A context in which this rank sets messages aside, for a claim or a subscription.
    pub fn claimed(serial: u64) -> Self {
        Self(Self::CLAIMED | serial)
    }

    #[inline]
    pub fn is_claimed(self) -> bool {
        self.0 & Self::CLAIMED != 0
    }

    /// The twin in which this context's collectives travel.
    pub fn collective(self) -> Self {
        Self(self.0 | Self::COLLECTIVE)
    }

    /// The context of the group's plain messages, by which the group is known.
    pub fn plain(self) -> Self {
        Self(self.0 & !Self::COLLECTIVE)
    }

    pub fn is_collective(self) -> bool {
        self.0 & Self::COLLECTIVE != 0
    }
}

/// What a message says about itself. `source` is a rank of the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub context: Context,
    pub tag: Tag,
    pub source: Rank,
}

/// How a sender describes a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub context: Context,
    pub tag: Tag,
    pub len: usize,
}

impl Label {
    #[inline]
    pub fn sent_by(self, source: Rank) -> Envelope {
        Envelope { context: self.context, tag: self.tag, source }
    }
}

/// Which parts of an envelope a [`Pattern`] looks at, besides the context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    mask: u64,
    has_source: bool,
}

impl Shape {
    /// The one pattern of this shape that matches `envelope`.
    #[inline]
    pub fn around(self, &Envelope { context, tag, source }: &Envelope) -> Pattern {
        let (tags, source) = (Tags::masked(tag, self.mask), self.has_source.then_some(source));
        Pattern { context, tags, source }
    }

    /// Whether `other` looks at every part that this does.
    pub fn is_within(self, other: Self) -> bool {
        self.mask & !other.mask == 0 && (other.has_source || !self.has_source)
    }
}

/// What a receive asks of an envelope. `source` is a rank of the job, or `None` for any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub context: Context,
    pub tags: Tags,
    pub source: Option<Rank>,
}

impl Pattern {
    #[inline]
    pub fn matches(&self, envelope: &Envelope) -> bool {
        self.tags.contains(envelope.tag)
            && self.context == envelope.context
            && self.source.is_none_or(|source| source == envelope.source)
    }

    /// Whether this matches every envelope that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.shape().is_within(other.shape()) && self.matches(&other.example())
    }

    #[inline]
    pub fn shape(&self) -> Shape {
        Shape { mask: self.tags.mask, has_source: self.source.is_some() }
    }

    /// The same for two patterns only if they are equal.
    pub fn key(&self) -> Key {
        (self.context.0, self.tags.mask, self.tags.value, self.source)
    }

    /// An envelope that this matches. Unless this is a wildcard, it is the only one.
    #[inline]
    pub fn example(&self) -> Envelope {
        let (tag, source) = (Tag(self.tags.value), self.source.unwrap_or_default());
        Envelope { context: self.context, tag, source }
    }
}

/// A [`Pattern`] in a form that can be sorted.
pub(crate) type Key = (u64, u64, u64, Option<Rank>);

impl Default for Pattern {
    fn default() -> Self {
        Self { context: Context::WORLD, tags: Tags::ANY, source: None }
    }
}

impl From<Envelope> for Pattern {
    #[inline]
    fn from(Envelope { context, tag, source }: Envelope) -> Self {
        Self { context, tags: tag.into(), source: Some(source) }
    }
}
