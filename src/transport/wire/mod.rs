//! Everything that the transports between nodes read from another process, as pure functions.
//!
//! Integers are little-endian, and all but frames and tags are in `postcard`'s format. A parser
//! refuses what it does not understand, and never panics.
#![forbid(unsafe_code)]

pub(super) mod card;
pub(super) mod hello;
pub(super) mod note;
pub(super) mod record;
pub(super) mod tag;

/// Gives `bytes` to every parser, and checks that what one accepts survives a round trip.
#[cfg(any(test, fuzzing))]
pub fn parse_all(mut bytes: &[u8]) {
    use self::record::Record;
    if let Ok(address) = card::decode::<card::Address>(bytes) {
        assert_eq!(card::decode(&card::encode(&address)), Ok(address));
    }
    if let Some(bits) = bytes.first_chunk().copied().map(u64::from_le_bytes) {
        assert!(tag::Tag::decode(bits, 0).is_none_or(|tag| tag.encode(0) == bits));
    }
    assert!(Record::whole(bytes).len() <= bytes.len());
    Record::frame_start(bytes);
    while let Some(record) = Record::take(&mut bytes) {
        if let Record::Control(control) = &record {
            assert_eq!(Record::take(&mut &control.record()[..]), Some(record));
        }
    }
}

#[cfg(test)]
mod tests;
