//! A record is a kind, a 24-bit length and a body. A stream is a series of records, and an
//! adapter's packet is a header and any number of them.

use super::{Reader, put_short};
use crate::Rank;
use crate::buffer::Part;
use crate::transport::fabric::detector::{self, Gossip, RankSet};
use crate::transport::{Frame, MAX_FRAME_HEADER, WIRE_VERSION};

/// Who sent a packet, and where it belongs in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub key: u128,
    pub source: Rank,
    pub sequence: u32,
    /// The sequence number that the source expects next.
    pub acknowledged: u32,
    /// The source asks for an acknowledgement at once.
    pub urgent: bool,
    /// Every earlier packet had left the source, and so needs nothing more of it to arrive.
    pub trailing: bool,
}

impl Header {
    pub const LEN: usize = 32;
    const URGENT: u32 = 1 << 31;
    const TRAILING: u32 = 1 << 30;

    #[inline]
    pub fn encode(self) -> [u8; Self::LEN] {
        let source = self.source.0
            | (u32::from(self.urgent) * Self::URGENT)
            | (u32::from(self.trailing) * Self::TRAILING);
        let mut out = [0; Self::LEN];
        out[..4].copy_from_slice(&WIRE_VERSION.to_le_bytes());
        out[4..20].copy_from_slice(&self.key.to_le_bytes());
        out[20..24].copy_from_slice(&source.to_le_bytes());
        out[24..28].copy_from_slice(&self.sequence.to_le_bytes());
        out[28..].copy_from_slice(&self.acknowledged.to_le_bytes());
        out
    }

    /// The header and the records of a packet of this version.
    #[inline]
    pub fn decode(packet: &[u8]) -> Option<(Self, &[u8])> {
        let mut reader = Reader(packet);
        if reader.u32()? != WIRE_VERSION {
            return None;
        }
        let key = u128::from_le_bytes(reader.array()?);
        let (source, sequence, acknowledged) = (reader.u32()?, reader.u32()?, reader.u32()?);
        let (urgent, trailing) = (source & Self::URGENT != 0, source & Self::TRAILING != 0);
        let source = Rank(source & !(Self::URGENT | Self::TRAILING));
        Some((Self { key, source, sequence, acknowledged, urgent, trailing }, reader.0))
    }
}

const FRAME: u8 = 0;
const CHUNK: u8 = 1;
const READY: u8 = 2;
const COPY: u8 = 3;
const DONE: u8 = 4;
const DECLINED: u8 = 5;
const WITHDRAWN: u8 = 6;
const SENT: u8 = 7;
const PACKET: u8 = 8;
const GOSSIP: u8 = 9;
const GOODBYE: u8 = 10;
const HANDSHAKE: u8 = 11;
const AHEAD: u8 = 12;
const PORT_CLOSED: u8 = 13;

/// A record's prefix, and a frame's longest header.
pub(crate) const LONGEST_HEAD: usize = Record::PREFIX + MAX_FRAME_HEADER;

/// One item of a packet or a stream. The last four kinds go only on streams.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    /// The protocol's.
    Frame(&'a [u8]),
    /// Part of a placed payload that goes in packets after all.
    Chunk { key: u64, offset: u64, bytes: &'a [u8] },
    /// About a placed payload.
    Note(Note),
    /// A whole packet that the provider could not take yet.
    Packet(&'a [u8]),
    /// The failure detector's.
    Gossip(Gossip),
    /// The sender is closing. It has had the packets before this sequence number, if it had any.
    Goodbye(Option<u32>),
    /// Leads up to the provider's connecting, in the asker's round of this number.
    Handshake(Step, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// May the endpoint for packets connect?
    Ask,
    /// May the one for payloads?
    AskForPayloads,
    Ready,
    Done,
}

/// What one side of a placed transfer tells the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Note {
    pub key: u64,
    pub news: News,
}

/// The first four come from the receiver, whose final word is `Done` or `Declined`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum News {
    /// A tagged receive is posted.
    Ready(Piece),
    /// Send the whole payload in chunks instead.
    Copy,
    /// The whole payload has arrived.
    Done,
    /// The receiver has taken its buffer back.
    Declined,
    /// The sender has taken its buffer back.
    Withdrawn,
    /// The piece left the sender a while ago.
    Sent,
    /// The whole payload is posted with this tag, to the receiver's port of this generation.
    Ahead { len: u64, tag: u64, port: u32 },
    /// From either side, of no payload in particular: nothing more will pass through its port.
    PortClosed,
}

/// The part of a payload that one tagged receive waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub offset: u64,
    pub len: u64,
    pub tag: u64,
    /// The generation and the name of the receiver's port.
    pub port: u32,
    pub name: Vec<u8>,
}

impl<'a> Record<'a> {
    /// What a record takes besides its body.
    pub const PREFIX: usize = 4;
    /// What a chunk takes besides its bytes.
    pub const CHUNK_PREFIX: usize = Self::PREFIX + 16;

    pub fn gossip(Gossip { asked, answered, news }: &Gossip) -> Vec<u8> {
        let mut record = vec![0; Self::PREFIX];
        let counts = [*asked, *answered, news.closed.0.len() as u32];
        record.extend(counts.iter().flat_map(|count| count.to_le_bytes()));
        record.extend(news.closed.0.iter().chain(&*news.failed.0).flat_map(|it| it.to_le_bytes()));
        begin(GOSSIP, &mut record);
        record
    }

    pub fn goodbye(expected: Option<u32>) -> Vec<u8> {
        let mut record = vec![0; Self::PREFIX];
        record.extend(expected.iter().flat_map(|number| number.to_le_bytes()));
        begin(GOODBYE, &mut record);
        record
    }

    pub fn handshake(step: Step, round: u32) -> Vec<u8> {
        [prefix(HANDSHAKE, 8), (step as u32).to_le_bytes(), round.to_le_bytes()].concat()
    }

    /// The length of the record with which `bytes` begin, if they have its prefix.
    #[inline]
    pub fn first_len(bytes: &[u8]) -> Option<usize> {
        Some(Self::PREFIX + (u32::from_le_bytes(*bytes.first_chunk()?) as usize >> 8))
    }

    /// The part of `bytes` that is whole records.
    #[inline]
    pub fn whole(bytes: &[u8]) -> &[u8] {
        let mut rest = bytes;
        while let Some(after) = Self::first_len(rest).and_then(|len| rest.get(len..)) {
            rest = after;
        }
        &bytes[..bytes.len() - rest.len()]
    }

    /// If `bytes` are the start of a frame, what has come of that, and how many bytes have not.
    #[inline]
    pub fn frame_start(bytes: &[u8]) -> Option<(&[u8], usize)> {
        let missing = Self::first_len(bytes)?.checked_sub(bytes.len())?;
        (bytes[0] == FRAME && missing > 0).then(|| (&bytes[Self::PREFIX..], missing))
    }

    /// All that comes before the payload, in a frame with `len` bytes of that.
    pub fn frame_head(header: [u8; MAX_FRAME_HEADER], len: usize) -> [u8; LONGEST_HEAD] {
        let mut head = [0; LONGEST_HEAD];
        head[..Self::PREFIX].copy_from_slice(&prefix(FRAME, MAX_FRAME_HEADER + len));
        head[Self::PREFIX..].copy_from_slice(&header);
        head
    }

    /// Takes the first record off `records`. `None` if that is empty or malformed.
    #[inline]
    pub fn take(records: &mut &'a [u8]) -> Option<Self> {
        let mut reader = Reader(records);
        let prefix = reader.u32()?;
        let (kind, body) = (prefix as u8, reader.bytes(prefix as usize >> 8)?);
        let record = if kind == FRAME { Self::Frame(body) } else { Self::own(kind, Reader(body))? };
        *records = reader.0;
        Some(record)
    }

    fn own(kind: u8, mut body: Reader<'a>) -> Option<Self> {
        match kind {
            PACKET => return Some(Self::Packet(body.0)),
            GOSSIP => return read_gossip(body).map(Self::Gossip),
            GOODBYE => return Some(Self::Goodbye(body.u32())),
            HANDSHAKE => {
                let step = *[Step::Ask, Step::AskForPayloads, Step::Ready, Step::Done]
                    .get(body.u32()? as usize)?;
                return Some(Self::Handshake(step, body.u32()?));
            }
            _ => {}
        }
        let key = body.u64()?;
        let news = match kind {
            CHUNK => return Some(Self::Chunk { key, offset: body.u64()?, bytes: body.0 }),
            READY => {
                let (offset, len, tag) = (body.u64()?, body.u64()?, body.u64()?);
                News::Ready(Piece {
                    offset,
                    len,
                    tag,
                    port: body.u32()?,
                    name: body.short()?.to_vec(),
                })
            }
            AHEAD => News::Ahead { len: body.u64()?, tag: body.u64()?, port: body.u32()? },
            PORT_CLOSED => News::PortClosed,
            COPY => News::Copy,
            DONE => News::Done,
            DECLINED => News::Declined,
            WITHDRAWN => News::Withdrawn,
            SENT => News::Sent,
            _ => return None,
        };
        body.0.is_empty().then_some(Self::Note(Note { key, news }))
    }
}

fn read_gossip(mut body: Reader<'_>) -> Option<Gossip> {
    let (asked, answered, closed_words) = (body.u32()?, body.u32()?, body.u32()?);
    let mut closed: Vec<_> = std::iter::from_fn(|| body.u64()).collect();
    let failed =
        (closed_words as usize <= closed.len()).then(|| closed.split_off(closed_words as usize))?;
    let news = detector::News { closed: RankSet(closed.into()), failed: RankSet(failed.into()) };
    body.0.is_empty().then_some(Gossip { asked, answered, news })
}

impl Note {
    /// The whole record.
    pub fn encode(&self) -> Vec<u8> {
        let mut record = Vec::with_capacity(64);
        record.extend([0; Record::PREFIX]);
        record.extend(self.key.to_le_bytes());
        let kind = match &self.news {
            News::Ready(Piece { offset, len, tag, port, name }) => {
                record.extend([offset, len, tag].iter().flat_map(|number| number.to_le_bytes()));
                record.extend(port.to_le_bytes());
                put_short(&mut record, name);
                READY
            }
            News::Ahead { len, tag, port } => {
                record.extend([len, tag].iter().flat_map(|number| number.to_le_bytes()));
                record.extend(port.to_le_bytes());
                AHEAD
            }
            News::PortClosed => PORT_CLOSED,
            News::Copy => COPY,
            News::Done => DONE,
            News::Declined => DECLINED,
            News::Withdrawn => WITHDRAWN,
            News::Sent => SENT,
        };
        begin(kind, &mut record);
        record
    }
}

/// A record on its way out, whose payload is still in its owner's memory.
pub(crate) struct Outgoing<'a> {
    head: [u8; LONGEST_HEAD],
    head_len: usize,
    pub payload: Part<'a>,
    /// Whether it counts as in flight until it has left.
    pub is_frame: bool,
}

impl<'a> Outgoing<'a> {
    /// Has `write` fill in the `len` bytes between the prefix and the payload.
    #[inline]
    fn new(kind: u8, len: usize, write: impl FnOnce(&mut [u8]), payload: Part<'a>) -> Self {
        let (mut head, head_len) = ([0; LONGEST_HEAD], Record::PREFIX + len);
        head[..Record::PREFIX].copy_from_slice(&prefix(kind, len + payload.len()));
        write(&mut head[Record::PREFIX..head_len]);
        Self { head, head_len, payload, is_frame: kind != CHUNK }
    }

    #[inline]
    pub fn frame(frame: Frame<'a>) -> Self {
        let header = Frame { payload: Part::EMPTY, ..frame };
        Self::new(FRAME, header.len(), |out| header.write(out), frame.payload)
    }

    pub fn chunk(key: u64, offset: u64, bytes: &'a [u8]) -> Self {
        let words = [key, offset].map(u64::to_le_bytes);
        let words = words.as_flattened();
        Self::new(CHUNK, words.len(), |out| out.copy_from_slice(words), Part::Bytes(bytes))
    }

    pub fn packet(bytes: &'a [u8]) -> Self {
        Self::new(PACKET, 0, |_| {}, Part::Bytes(bytes))
    }

    /// All that comes before the payload.
    #[inline]
    pub fn head(&self) -> &[u8] {
        &self.head[..self.head_len]
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.head_len + self.payload.len()
    }

    /// Fills `out`, which has the record's length.
    #[inline]
    pub fn write(&self, out: &mut [u8]) {
        let (head, payload) = out.split_at_mut(self.head_len);
        head.copy_from_slice(self.head());
        self.payload.copy_to(payload);
    }
}

#[cfg(test)]
impl Outgoing<'_> {
    pub fn to_vec(&self) -> Vec<u8> {
        let mut record = vec![0; self.len()];
        self.write(&mut record);
        record
    }
}

#[inline]
fn prefix(kind: u8, body_len: usize) -> [u8; Record::PREFIX] {
    ((body_len as u32) << 8 | u32::from(kind)).to_le_bytes()
}

fn begin(kind: u8, record: &mut [u8]) {
    let (start, body) = record.split_at_mut(Record::PREFIX);
    start.copy_from_slice(&prefix(kind, body.len()));
}
