//! Messages that are serialisable values, and bytes that are not.

use std::collections::BTreeMap;
use std::fmt::Debug;

use futures_lite::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::on_tokio;
use crate::prelude::*;

#[apply(on_each_transport!)]
fn values_arrive_and_bad_bytes_name_their_sender(job: Job) {
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    enum Order {
        Stop,
        Solve { name: String, grid: Vec<f64> },
    }
    let solve = Order::Solve { name: "plate".into(), grid: vec![0.5; 100_000] };
    let absurd = [&[1, 0][..], &[0xff; 8], &[0x7f]].concat();
    let bad = [vec![], vec![9], vec![0, 0], absurd];
    on_tokio(job, 2, async |ep| {
        if ep.rank() == Rank(1) {
            ep.share()?.send_value(Rank(0), DATA, &Order::Stop)?;
            ep.send_value(Rank(0), DATA, &solve).await?;
            for bytes in bad {
                ep.send(Rank(0), DATA, bytes).await?;
            }
            return ep.send_value(Rank(0), DATA, &Order::Stop).await;
        }
        assert_eq!(ep.recv_value::<Order>(Rank(1), DATA).await?.0, Order::Stop);
        assert_eq!(ep.share()?.recv_value::<Order>(Rank(1), DATA)?.0, solve);
        let mut orders = ep.values::<Order>(Rank(1), DATA);
        for _ in bad {
            let words = format!("from rank 1 with tag {DATA} does not decode");
            assert_fails!(orders.next().await.unwrap(), Error::Decode { .. }, &words);
        }
        assert_eq!(orders.next().await.unwrap()?.0, Order::Stop);
        Ok(())
    });
}

fn assert_arrives<T>(ep: &mut Endpoint, value: T) -> Result<()>
where
    T: Debug + PartialEq + Serialize + DeserializeOwned,
{
    ep.send_value(Rank(0), DATA, &value)?;
    assert_eq!(ep.recv_value::<T>(Rank(0), DATA)?.0, value);
    Ok(())
}

fn assert_refused<T: DeserializeOwned>(ep: &mut Endpoint, bytes: &[u8], why: &str) -> Result<()> {
    ep.send(Rank(0), DATA, bytes)?;
    let Err(error @ Error::Decode { .. }) = ep.recv_value::<T>(Rank(0), DATA) else {
        panic!("a {} was not refused", std::any::type_name::<T>());
    };
    let words = error.to_string();
    assert!(words.contains("from rank 0 with tag 1") && words.contains(why), "{words}");
    Ok(())
}

#[test]
fn endless_items_that_take_no_bytes_are_refused() {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    struct Mark;
    const WHY: &str = "absurd length";
    Job::new(Layout::Shm).all(1, |ep| {
        let endless = [&[0xff; 8][..], &[0x7f]].concat();
        assert_refused::<Vec<()>>(ep, &endless, WHY)?;
        assert_refused::<Vec<[Mark; 2]>>(ep, &endless, WHY)?;
        assert_refused::<BTreeMap<(), ()>>(ep, &endless, WHY)?;
        assert_refused::<Option<(Vec<Mark>,)>>(ep, &[&[1], &endless[..]].concat(), WHY)?;
        // Each of these sequences is credible by itself.
        let many = [vec![100], [0xff, 0xff, 0x0f].repeat(100)].concat();
        assert_refused::<Vec<Vec<()>>>(ep, &many, WHY)?;
        assert_arrives(ep, vec![(); 100_000])?;
        assert_arrives(ep, vec![[Mark; 32]; 35_000])
    });
}

#[test]
fn endless_nesting_is_refused_before_the_stack_overflows() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Tree {
        Leaf,
        Boxed(Box<Tree>),
        Pair(Box<Tree>, char),
        Named { child: Option<Box<Tree>> },
        List(Vec<Tree>),
        Map(BTreeMap<u8, Tree>),
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);
    Job::new(Layout::Shm).all(1, |ep| {
        for level in [&[1][..], &[2], &[3, 1], &[4, 1], &[5, 1, 0]] {
            assert_refused::<Tree>(ep, &level.repeat(1_000_000), "too deeply")?;
        }
        assert_refused::<Chain>(ep, &[1; 1_000_000], "too deeply")?;
        let grow = |tree, nth| match nth % 5 {
            0 => Tree::Boxed(Box::new(tree)),
            1 => Tree::Pair(Box::new(tree), 'é'),
            2 => Tree::Named { child: Some(Box::new(tree)) },
            3 => Tree::List(vec![tree, Tree::Named { child: None }]),
            _ => Tree::Map([(1, tree)].into()),
        };
        assert_arrives(ep, (0..128).fold(Tree::Leaf, grow))?;
        assert_arrives(ep, (Chain(Some(Chain(None).into())), std::net::Ipv4Addr::LOCALHOST, -1i128))
    });
}
