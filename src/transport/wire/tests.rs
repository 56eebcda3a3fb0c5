use std::net::{IpAddr, SocketAddr};

use proptest::collection::vec;
use proptest::prelude::*;

use super::card::{self, Address, MAX_ADDRESSES};
use super::note::{Lane, Note};
use super::record::{Control, Record};
use super::tag::{Kind, Tag, USED_BITS};
use super::{hello, parse_all};
use crate::Rank;
use crate::buffer::Part;
use crate::transport::liveness::{Gossip, News, RankSet};
use crate::transport::tests::seeded;
use crate::transport::{Frame, Job};

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..=most)
}

fn addresses() -> impl Strategy<Value = Vec<SocketAddr>> {
    vec(any::<(IpAddr, u16)>().prop_map(SocketAddr::from), 1..=MAX_ADDRESSES)
}

fn endpoint_address() -> impl Strategy<Value = Address> {
    let host = vec(any::<char>(), 0..60).prop_map(String::from_iter);
    (any::<u64>(), host, addresses()).prop_map(|(allowance, host, listeners)| Address {
        allowance,
        host: host.into(),
        listeners,
    })
}

fn note() -> impl Strategy<Value = Note> {
    let lane = prop::sample::select(vec![Lane::Packets, Lane::Payloads]);
    (lane, any::<(u32, u32, u64)>(), bytes(255)).prop_flat_map(
        |(lane, (round, packets, tag), name)| {
            prop::sample::select(vec![
                Note::Ask { lane, round },
                Note::Ready { lane, round, name },
                Note::Done { lane },
                Note::ReadyForPayloads,
                Note::Refused { tag },
                Note::StopZeroCopy,
                Note::Flush { packets },
                Note::Received { packets, payloads: round },
            ])
        },
    )
}

fn gossip() -> impl Strategy<Value = Gossip> {
    let ranks = || vec(any::<u64>(), 0..4).prop_map(|words| RankSet(words.into()));
    (any::<(u32, u32)>(), ranks(), ranks()).prop_map(|((asked, answered), closed, failed)| Gossip {
        asked,
        answered,
        news: News { closed, failed },
    })
}

fn tag() -> impl Strategy<Value = Tag> {
    let kinds = vec![Kind::Frame, Kind::FrameWantingReport, Kind::Report, Kind::Switch];
    (0..100_000u32, prop::sample::select(kinds), 0..4096u32, 0..4096u32, 0..16u8).prop_map(
        |(source, kind, number, received, shorthand)| Tag {
            source: Rank(source),
            kind,
            number,
            received,
            shorthand,
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn addresses_survive_the_wire(address in endpoint_address()) {
        prop_assert_eq!(card::decode(&card::encode(&address)), Ok(address));
    }

    #[test]
    fn records_survive_the_wire(note in note(), gossip in gossip(), cut: prop::sample::Index) {
        let controls = [Control::Note(note), Control::Gossip(gossip)];
        let [first, second] = controls.each_ref().map(Control::record);
        let stream = [&first[..], &second].concat();
        let mut records = Record::whole(&stream);
        let records: Vec<_> = std::iter::from_fn(|| Record::take(&mut records)).collect();
        prop_assert_eq!(records, controls.map(Record::Control));
        prop_assert_eq!(Record::whole(&stream[..first.len() + cut.index(second.len())]), first);
    }

    #[test]
    fn a_frame_that_has_come_in_part_is_two_frames_with_its_header(
        header: [u64; 7],
        payload in bytes(300),
        cut in any::<prop::sample::Index>(),
    ) {
        let frame = |payload| Frame { header, header_len: 56, payload: Part::Bytes(payload) };
        let record = |payload| {
            let mut head = Vec::new();
            Record::begin_frame(&frame(payload), &mut head);
            [&head, payload].concat()
        };
        let (whole, cut) = (record(&payload), cut.index(payload.len() + 1));
        let (start, rest) = whole.split_at(60 + cut);
        let other_kind = [&[start[0] + 1], &start[1..]].concat();
        prop_assert_eq!(Record::frame_start(&other_kind), None);
        match Record::frame_start(start) {
            None => prop_assert!(rest.is_empty()),
            Some((start, missing)) => {
                prop_assert_eq!(start, &record(&payload[..cut])[4..]);
                let head = Record::frame_head(*start.first_chunk().unwrap(), missing);
                prop_assert_eq!([&head, rest].concat(), record(&payload[cut..]));
            }
        }
    }

    #[test]
    fn tags_fit_in_48_bits_and_decode_only_with_their_key(tag in tag(), key in 0..1u64 << 48) {
        let bits = Tag { number: tag.number + 4096, ..tag }.encode(key);
        prop_assert!(bits < 1 << 48);
        prop_assert_eq!(Tag::decode(bits, key), Some(tag));
        prop_assert_eq!(Tag::decode(bits, key ^ (USED_BITS + 1)), None);
    }

    #[test]
    fn damaged_input_is_refused_or_read_consistently(
        mut input in prop_oneof![
            endpoint_address().prop_map(|address| card::encode(&address)),
            note().prop_map(|note| Control::Note(note).record()),
            gossip().prop_map(|gossip| Control::Gossip(gossip).record()),
            bytes(80),
        ],
        damage in vec(any::<(prop::sample::Index, u8)>(), 0..3),
        end: prop::sample::Index,
    ) {
        input.push(0);
        for (at, byte) in damage {
            *at.get_mut(&mut input) = byte;
        }
        parse_all(&input[..input.len() - 1]);
        parse_all(&input[..end.index(input.len())]);
    }

    #[test]
    fn another_version_is_refused(address in endpoint_address()) {
        let job = Job { rank: Rank(1), size: 2, id: 0, key: 7, host: "".into(), allowance: 0 };
        let (mut address, mut hello) = (card::encode(&address), hello::encode(7, Rank(0), Rank(1)));
        prop_assert_eq!((hello.len(), hello::caller(&hello, &job)), (hello::LEN, Some(Rank(0))));
        for version in [&mut address[0], &mut hello[4]] {
            *version += 1;
        }
        prop_assert!(card::decode::<Address>(&address).unwrap_err().contains("version"));
        prop_assert_eq!(hello::caller(&hello, &job), None);
    }
}
