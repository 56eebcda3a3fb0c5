//! Everything that the transports between nodes read from another process, as pure functions.
//!
//! Integers are little-endian. A parser refuses what it does not understand, and never panics.
#![forbid(unsafe_code)]

pub(super) mod address;
pub(super) mod hello;
pub(super) mod note;
pub(super) mod record;
pub(super) mod tag;

/// Bytes that are consumed from the front.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    #[inline]
    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// A field that [`put_short`] wrote.
    fn short(&mut self) -> Option<&'a [u8]> {
        let [len] = self.array()?;
        self.bytes(len.into())
    }
}

/// Appends at most 255 bytes of `field`, after their count.
fn put_short(out: &mut Vec<u8>, field: &[u8]) {
    let len = u8::try_from(field.len()).unwrap_or(u8::MAX);
    out.push(len);
    out.extend(&field[..len.into()]);
}

/// Gives `bytes` to every parser, and checks that what one accepts survives a round trip.
#[cfg(any(test, fuzzing))]
pub fn parse_all(bytes: &[u8]) {
    if let Ok(address) = address::EndpointAddress::decode(bytes) {
        assert_eq!(address::EndpointAddress::decode(&address.encode()), Ok(address));
    }
    if let Some(candidates) = address::Candidates::decode(bytes) {
        assert_eq!(address::Candidates::decode(&candidates.encode()), Some(candidates));
    }
    if let Some(hello) = bytes.first_chunk().and_then(hello::Hello::decode) {
        assert!(bytes.starts_with(&hello.encode()));
    }
    if let Some(bits) = bytes.first_chunk().copied().map(u64::from_le_bytes)
        && let Some(tag) = tag::Tag::decode(bits, 0)
    {
        assert_eq!(tag.encode(0), bits);
    }
    assert!(record::Record::whole(bytes).len() <= bytes.len());
    record::Record::frame_start(bytes);
    let mut body = bytes;
    while let Some(record) = record::Record::take(&mut body) {
        let encoded = match &record {
            record::Record::Note(note) => record::Record::note(note),
            record::Record::Gossip(gossip) => record::Record::gossip(gossip),
            _ => continue,
        };
        assert_eq!(record::Record::take(&mut &encoded[..]), Some(record));
    }
}

#[cfg(test)]
mod tests;
