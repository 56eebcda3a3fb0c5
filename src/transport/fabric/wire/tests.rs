use std::net::{IpAddr, SocketAddr};

use proptest::collection::vec;
use proptest::prelude::*;

use super::address::{Candidates, EndpointAddress, MAX_ADDRESSES};
use super::hello::Hello;
use super::packet::{Header, News, Note, Outgoing, Piece, Record};
use super::parse_all;
use crate::Rank;
use crate::buffer::Part;
use crate::transport::Frame;
use crate::transport::fabric::detector::{self, Gossip, RankSet};
use crate::transport::fabric::tests::seeded;

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..=most)
}

fn addresses() -> impl Strategy<Value = Vec<SocketAddr>> {
    vec(any::<(IpAddr, u16)>().prop_map(SocketAddr::from), 1..=MAX_ADDRESSES)
}

fn endpoint_address() -> impl Strategy<Value = EndpointAddress> {
    let host = vec(any::<char>(), 0..60).prop_map(String::from_iter);
    (any::<u64>(), host, bytes(255), addresses()).prop_map(|(allowance, host, name, listeners)| {
        EndpointAddress { allowance, host: host.into(), name, listeners }
    })
}

fn note() -> impl Strategy<Value = Note> {
    let ready =
        (any::<([u64; 3], u32)>(), bytes(255)).prop_map(|(([offset, len, tag], port), name)| {
            News::Ready(Piece { offset, len, tag, port, name })
        });
    let ahead =
        any::<(u64, u64, u32)>().prop_map(|(len, tag, port)| News::Ahead { len, tag, port });
    let plain =
        vec![News::Copy, News::Done, News::Declined, News::Withdrawn, News::Sent, News::PortClosed];
    (any::<u64>(), prop_oneof![ready, ahead, prop::sample::select(plain)])
        .prop_map(|(key, news)| Note { key, news })
}

fn gossip() -> impl Strategy<Value = Gossip> {
    let ranks = || vec(any::<u64>(), 0..4).prop_map(|words| RankSet(words.into()));
    (any::<(u32, u32)>(), ranks(), ranks()).prop_map(|((asked, answered), closed, failed)| Gossip {
        asked,
        answered,
        news: detector::News { closed, failed },
    })
}

fn header() -> impl Strategy<Value = Header> {
    (any::<(u128, u32, u32, bool, bool)>(), 0..1u32 << 20).prop_map(
        |((key, sequence, acknowledged, urgent, trailing), source)| Header {
            key,
            source: Rank(source),
            sequence,
            acknowledged,
            urgent,
            trailing,
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn addresses_survive_the_wire(address in endpoint_address(), stack: u64) {
        let candidates = Candidates { stack, addresses: address.listeners.clone() };
        prop_assert_eq!(Candidates::decode(&candidates.encode()), Some(candidates));
        prop_assert_eq!(EndpointAddress::decode(&address.encode()), Ok(address));
    }

    #[test]
    fn stream_messages_survive_the_wire(
        (key, from, to, last) in any::<(u128, u32, u32, Option<u32>)>(),
        gossip in gossip(),
        cut: prop::sample::Index,
    ) {
        let hello = Hello { key, from: Rank(from), to: Rank(to) };
        prop_assert_eq!(Hello::decode(&hello.encode()), Some(hello));
        let (first, second) = (Record::goodbye(last), Record::gossip(&gossip));
        let stream = [&first[..], &second].concat();
        let mut records = Record::whole(&stream);
        let records: Vec<_> = std::iter::from_fn(|| Record::take(&mut records)).collect();
        prop_assert_eq!(records, [Record::Goodbye(last), Record::Gossip(gossip)]);
        prop_assert_eq!(Record::whole(&stream[..first.len() + cut.index(second.len())]), first);
    }

    #[test]
    fn a_frame_that_has_come_in_part_is_two_frames_with_its_header(
        header: [u64; 7],
        payload in bytes(300),
        cut in any::<prop::sample::Index>(),
    ) {
        let frame = |payload| Frame { header, header_len: 56, payload: Part::Bytes(payload) };
        let record = |payload| Outgoing::frame(frame(payload)).to_vec();
        let (whole, cut) = (record(&payload), cut.index(payload.len() + 1));
        let (start, rest) = whole.split_at(60 + cut);
        let packet = Outgoing::packet(&whole).to_vec();
        prop_assert_eq!(Record::frame_start(&packet[..60 + cut]), None);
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
    fn packets_survive_the_wire(header in header(), note in note(), body in bytes(300), key: u64) {
        let frame = Outgoing::frame(body.as_slice().into()).to_vec();
        let chunk = Outgoing::chunk(key, !key, &body).to_vec();
        let packet = [&header.encode()[..], &frame, &note.encode(), &chunk].concat();

        let (decoded, mut records) = Header::decode(&packet).unwrap();
        prop_assert_eq!(decoded, header);
        let records: Vec<_> = std::iter::from_fn(|| Record::take(&mut records)).collect();
        let chunk = Record::Chunk { key, offset: !key, bytes: &body };
        prop_assert_eq!(records, [Record::Frame(&body), Record::Note(note), chunk]);
    }

    #[test]
    fn damaged_input_is_refused_or_read_consistently(
        mut input in prop_oneof![
            endpoint_address().prop_map(|address| address.encode()),
            note().prop_map(|note| note.encode()),
            header().prop_map(|header| header.encode().to_vec()),
            gossip().prop_map(|gossip| Record::gossip(&gossip)),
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
    fn another_version_is_refused(address in endpoint_address(), header in header()) {
        let (mut address, mut header) = (address.encode(), header.encode());
        let mut hello = Hello { key: 0, from: Rank(0), to: Rank(1) }.encode();
        for version in [&mut address[0], &mut header[0], &mut hello[4]] {
            *version += 1;
        }
        prop_assert!(EndpointAddress::decode(&address).unwrap_err().contains("version"));
        prop_assert_eq!((Header::decode(&header), Hello::decode(&hello)), (None, None));
    }
}
