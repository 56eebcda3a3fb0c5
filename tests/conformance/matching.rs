//! Which receive gets which message.

use crate::prelude::*;

#[apply(everywhere)]
fn a_mask_picks_the_oldest_message_whose_bits_agree(job: Job) {
    const TAGS: [u64; 5] = [0x1a, 0x2b, 1 << 63 | 0x2c, 0x1d, 0x2e];
    job.pair(
        |ep, to| {
            TAGS.into_iter().for_each(|tag| post(ep, to, Tag(tag), vec![tag as u8]));
            signal(ep, to)
        },
        |ep, from| {
            hear(ep, from)?;
            let twenties = Tags::masked(Tag(0x2f), 0xf0);
            let top_bit = Tags::masked(Tag(u64::MAX), 1 << 63);
            let asked =
                [(top_bit, 2), (twenties, 1), (twenties, 4), (Tags::ANY, 0), (Tags::ANY, 3)];
            for (tags, nth) in asked {
                let (bytes, status) = ep.recv_vec::<u8>(Source::Any, tags)?;
                assert_eq!(status, Status { source: from, tag: Tag(TAGS[nth]), len: 1 });
                assert_eq!(bytes, [TAGS[nth] as u8]);
            }
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_message_goes_to_the_oldest_receive_whether_exact_or_wildcard(job: Job) {
    job.pair(
        |ep, to| {
            hear(ep, to)?;
            (0..12u32).try_for_each(|nth| ep.send(to, DATA, &nth))
        },
        |ep, from| {
            // Enough that the matcher must use its index.
            let _in_the_way: Vec<_> =
                (0..20).map(|_| ep.start_recv_vec::<u8>(from, OTHER)).collect();
            let sources = [from.into(), Source::Any].into_iter().cycle();
            let tags = [DATA.into(), DATA.into(), Tags::ANY].into_iter().cycle();
            let start = |(source, tags)| ep.start_recv(source, tags, vec![99u32]);
            let mut receives: Vec<_> = sources.zip(tags).take(12).map(start).collect();
            signal(ep, from)?;
            ep.wait_all(&mut receives, None)?;
            assert!(receives.iter().map(|it| it.buffer().unwrap()[0]).eq(0..12));
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn of_two_racing_senders_a_wildcard_takes_one_and_leaves_the_other(job: Job) {
    job.all(3, |ep| {
        for len in LENGTHS.repeat(8) {
            if ep.rank() != Rank(0) {
                hear(ep, Rank(0))?;
                ep.send(Rank(0), DATA, &payload(ep.rank().index(), len))?;
                continue;
            }
            let mut receive = ep.start_recv(Source::Any, DATA, vec![0u8; len]);
            others(ep).try_for_each(|sender| signal(ep, sender))?;
            let winner = ep.wait(&mut receive)?.source;
            let loser = Rank(3 - winner.0);
            assert_eq!(ep.probe(Source::Any, DATA)?.source, loser);
            expect(ep, loser, DATA, loser.index(), len)?;
            assert_payload(receive.buffer().unwrap(), winner.index(), len);
            assert_eq!(ep.try_probe(Source::Any, DATA)?, None);
        }
        Ok(())
    });
}

const DEPTH: u64 = 100_000;

/// A matcher that searched its queues would take 10^10 steps here, and miss the deadline by far.
#[apply(everywhere)]
fn an_exact_match_stays_quick_behind_100_000_others(job: Job) {
    let distinct = |nth: u64| Tag((nth + 1) << 20);
    job.pair(
        |ep, to| {
            hear(ep, to)?;
            let numbers: Vec<_> = (0..DEPTH).collect();
            ep.scope(|s| {
                for nth in numbers.iter().rev() {
                    s.send(to, distinct(*nth), nth)?;
                }
                for nth in &numbers {
                    s.send(to, DATA, nth)?;
                }
                for nth in &numbers {
                    s.send(to, distinct(*nth), nth)?;
                }
                s.send(to, SIGNAL, b"").map(drop)
            })
        },
        |ep, from| {
            let _one_tag: Vec<_> =
                (0..DEPTH).map(|_| ep.start_recv_vec::<u8>(from, OTHER)).collect();
            let mut numbers = vec![u64::MAX; DEPTH as usize];
            ep.scope(|s| {
                for (nth, number) in (0..).zip(&mut numbers) {
                    s.recv(from, distinct(nth), number)?;
                }
                s.send(from, SIGNAL, b"")
            })?;
            assert!(numbers.iter().copied().eq(0..DEPTH));

            hear(ep, from)?;
            assert_eq!(ep.snapshot()?.unexpected_count as u64, 2 * DEPTH);
            let mut again = vec![[u64::MAX; 2]; DEPTH as usize];
            ep.scope(|s| {
                for (nth, [by_tag, in_order]) in (0..DEPTH).rev().zip(&mut again) {
                    s.recv(from, distinct(nth), by_tag)?;
                    s.recv(from, DATA, in_order)?;
                }
                Ok(())
            })?;
            assert!(again.into_iter().eq((0..DEPTH).map(|nth| [DEPTH - 1 - nth, nth])));
            Ok(())
        },
    );
}

#[apply(everywhere)]
fn a_message_that_is_no_whole_number_of_items_is_refused_and_stays_queued(job: Job) {
    job.pair(
        |ep, to| [7, LARGE + 7].into_iter().try_for_each(|len| ep.send(to, DATA, &payload(0, len))),
        |ep, from| {
            for len in [7, LARGE + 7] {
                let words = &format!(
                    "{len} bytes from rank {from} with tag 1 is no multiple of the item size, 4"
                );
                assert_fails!(ep.recv(from, DATA, &mut [0u32; 9]), Error::ItemSize { .. }, words);
                assert_fails!(ep.recv_vec::<u32>(from, DATA), Error::ItemSize { .. }, words);
                assert_fails!(ep.recv_view::<u32>(from, DATA), Error::ItemSize { .. }, words);
                expect(ep, from, DATA, 0, len)?;
            }
            Ok(())
        },
    );
}

#[apply(on_each_transport)]
fn a_rank_out_of_range_is_an_error_that_gives_the_range(job: Job) {
    job.all(2, |ep| {
        let (stray, world) = (Rank(2), ep.world());
        let mut request = ep.start_send(stray, DATA, vec![1u8]);
        let outcomes = [
            ep.send(stray, DATA, b""),
            ep.send(world.at(stray), DATA, b""),
            ep.recv(stray, DATA, &mut 0u8).map(drop),
            ep.probe(stray, DATA).map(drop),
            ep.scope(|s| s.send(stray, DATA, b"")).map(drop),
            ep.wait(&mut request).map(drop),
            ep.broadcast(&world, stray, &mut [0u8]),
        ];
        for outcome in outcomes {
            let words = "rank 2 is out of range: the ranks are 0 to 1";
            assert_fails!(outcome, Error::RankOutOfRange { .. }, words);
        }
        assert_eq!(request.into_buffer(), Some(vec![1]));
        Ok(())
    });
}

#[apply(on_each_transport)]
fn a_wait_that_only_this_rank_could_end_is_an_error(job: Job) {
    job.all(2, |ep| {
        let me = ep.rank();
        assert_fails!(ep.recv(me, DATA, &mut 0u8), Error::Deadlock(_), "would never end");
        assert_fails!(ep.probe(me, DATA), Error::Deadlock(_));
        assert_fails!(ep.ssend(me, DATA, b""), Error::Deadlock(_));
        Ok(())
    });
}
