//! Groups: their ranks, and their contexts.

use crate::prelude::*;

#[apply(everywhere)]
fn a_message_matches_only_in_its_own_group(job: Job) {
    job.all(3, |ep| {
        let world = ep.world();
        let groups = [world.clone(), ep.duplicate(&world)?, ep.duplicate(&world)?];
        let (next, last) = (Rank((ep.rank().0 + 1) % 3), Rank((ep.rank().0 + 2) % 3));
        for (nth, group) in groups.iter().enumerate() {
            drop(ep.start_send(group.at(next), DATA, vec![nth]));
        }
        // Nor does a collective take them, or they its messages.
        ep.barrier(&groups[1])?;
        for (nth, group) in groups.iter().enumerate().rev() {
            let (numbers, status) = ep.recv_vec::<usize>(group.any(), Tags::ANY)?;
            assert_eq!((numbers, status.source), (vec![nth], last));
        }
        Ok(())
    });
}

#[apply(everywhere)]
fn a_split_orders_each_colour_by_key_and_names_senders_by_their_new_ranks(job: Job) {
    job.all(5, |ep| {
        let me = u64::from(ep.rank().0);
        let part = ep.split(&ep.world(), me % 2, 10 - me)?;
        let members: &[u32] = if me % 2 == 0 { &[4, 2, 0] } else { &[3, 1] };
        assert!(part.members().iter().map(|rank| rank.0).eq(members.iter().copied()));
        assert_eq!(part.rank_of(ep.rank()), Some(part.rank()));
        assert_eq!(part.rank_of(Rank((ep.rank().0 + 1) % 2)), None);

        let (rank, size) = (part.rank().0, part.size());
        let (next, last) = (Rank((rank + 1) % size), Rank((rank + size - 1) % size));
        for source in [part.any(), part.at(last).into()] {
            let mut sender = 0u64;
            let status = ep.send_recv(part.at(next), DATA, &me, source, DATA, &mut sender)?;
            assert_eq!((status.source, sender), (last, members[last.index()].into()));
        }
        assert_fails!(ep.send(part.at(Rank(3)), DATA, b""), Error::RankOutOfRange { .. });
        Ok(())
    });
}

#[apply(everywhere)]
fn the_node_s_group_is_the_ranks_with_the_same_label(job: Job) {
    job.all(4, |ep| {
        let label = std::env::var("NEARWIRE_NODE").map_or(0, |label| label.as_bytes()[4]);
        let labels = ep.allgather(&ep.world(), &[label])?;
        let expected: Vec<_> = (0..4).map(Rank).filter(|it| labels[it.index()] == label).collect();
        let node = ep.node()?;
        assert_eq!(node.members(), expected);
        assert_eq!(ep.allgather(&node, &[label])?, vec![label; expected.len()]);
        Ok(())
    });
}

#[apply(everywhere)]
fn groups_made_and_dropped_100_000_times_keep_memory_flat(job: Job) {
    // Each cycle is a collective, which over a network takes long enough to make do with fewer.
    let cycles = if job.is_local() && job.is_eager() { 100_000 } else { 5000 };
    job.all(2, |ep| {
        let world = ep.world();
        let mut heap_after = |cycles| {
            (0..cycles).try_for_each(|_| ep.duplicate(&world).map(drop)).map(|()| usage::heap())
        };
        let (warm, worn) = (heap_after(1000)?, heap_after(cycles)?);
        assert!(worn < warm + 16 * KIB, "the heap grew from {warm} to {worn}");
        Ok(())
    });
}
