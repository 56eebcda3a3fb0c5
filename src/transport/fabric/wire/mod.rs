//! Everything that the fabric transport reads from another process, as pure functions.
//!
//! Integers are little-endian. A parser refuses what it does not understand, and never panics.
#![forbid(unsafe_code)]

pub(super) mod address;
pub(super) mod hello;
pub(super) mod packet;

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
    if let Some((header, _)) = packet::Header::decode(bytes) {
        assert!(bytes.starts_with(&header.encode()));
    }
    assert!(packet::Record::whole(bytes).len() <= bytes.len());
    packet::Record::frame_start(bytes);
    let mut body = bytes;
    while let Some(record) = packet::Record::take(&mut body) {
        let encoded = match &record {
            packet::Record::Note(note) => note.encode(),
            packet::Record::Gossip(gossip) => packet::Record::gossip(gossip),
            packet::Record::Goodbye(expected) => packet::Record::goodbye(*expected),
            packet::Record::Handshake(step, round) => packet::Record::handshake(*step, *round),
            _ => continue,
        };
        assert_eq!(packet::Record::take(&mut &encoded[..]), Some(record));
    }
}

#[cfg(test)]
mod tests;
