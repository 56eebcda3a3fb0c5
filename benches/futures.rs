//! The async endpoint on tokio: a ping-pong beside the blocking API's, and a service with many calls
//! in flight beside the same on Unix sockets. See docs/async.md.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Result, ensure};
use nearwire::bootstrap::Exchange;
use nearwire::{AsyncEndpoint, Endpoint, Rank, Settings, Tag, Tags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

const SAMPLES: usize = 9;
const TRIPS: u64 = 100_000;
const TASKS: u64 = 1000;
/// For each task, in one sample.
const CALLS: u64 = 50;
const CLIENT: Rank = Rank(0);
const SERVER: Rank = Rank(1);

/// The service.
fn answer(question: u64) -> u64 {
    question.wrapping_mul(3) + 1
}

/// Two endpoints with an engine each, so that samples of the two kinds can take turns.
struct Ends {
    blocking: Endpoint,
    futures: AsyncEndpoint,
}

fn main() -> Result<()> {
    let mut first = Endpoint::from_env()?;
    ensure!(first.size() == 2, "run this with `nearwire run -n 2`");
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let mut sockets = connect(&mut first, TASKS + 2)?;
    let second = second_endpoint(first.rank(), sockets.pop().expect("there are two to spare"))?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let mut ends = Ends { blocking: first, futures: second.into_tokio()? };
        let shared = sockets.pop().expect("there are two to spare");
        let mut rows = [const { Vec::new() }; 6];
        for _ in 0..SAMPLES {
            let (ep, me) = (ends.futures.clone(), ends.blocking.rank());
            let trips = 2 * TRIPS;
            ends.blocking.barrier(&ends.blocking.world())?;
            let started = Instant::now();
            blocking_ping_pong(&mut ends.blocking)?;
            rows[0].push(started.elapsed().as_nanos() as f64 / trips as f64);
            rows[1].push(ends.time(trips, in_task(ping_pong(ep.clone()))).await?);
            rows[2].push(ends.time(trips, ping_pong(ep.clone())).await?);
            rows[3].push(ends.time(TASKS * CALLS, in_task(over_nearwire(ep))).await?);
            let own = sockets.iter().map(stream).collect::<Result<_>>()?;
            rows[4].push(ends.time(TASKS * CALLS, in_task(over_own_sockets(me, own))).await?);
            let one = over_one_socket(me, stream(&shared)?);
            rows[5].push(ends.time(TASKS * CALLS, in_task(one)).await?);
        }
        if ends.blocking.rank() == CLIENT {
            report(rows);
        }
        Ok(())
    })
}

fn report(rows: [Vec<f64>; 6]) {
    let [blocking, task, main, calls, own, one] = rows.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[SAMPLES / 2]
    });
    println!("ping-pong, blocking       {blocking:7.0} ns");
    println!("ping-pong, in a task      {task:7.0} ns   {:.2} times the time", task / blocking);
    println!("ping-pong, in main        {main:7.0} ns   {:.2} times the time", main / blocking);
    println!("call, nearwire            {calls:7.0} ns");
    println!("call, a socket per task   {own:7.0} ns   {:.2} times the time", own / calls);
    println!("call, one batched socket  {one:7.0} ns   {:.2} times the time", one / calls);
}

impl Ends {
    /// Runs `work`, and gives its nanoseconds for each of `count` messages or calls.
    async fn time(&mut self, count: u64, work: impl Future<Output = Result<()>>) -> Result<f64> {
        self.blocking.barrier(&self.blocking.world())?;
        let started = Instant::now();
        work.await?;
        Ok(started.elapsed().as_nanos() as f64 / count as f64)
    }
}

async fn in_task(work: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    tokio::spawn(work).await?
}

fn blocking_ping_pong(ep: &mut Endpoint) -> Result<()> {
    let (is_client, mut ball) = (ep.rank() == CLIENT, [0]);
    for nth in 0..TRIPS {
        if is_client {
            ep.send(SERVER, Tag(0), &nth)?;
            ep.recv(SERVER, Tag(0), &mut ball)?;
            ensure!(ball == [answer(nth)]);
        } else {
            ep.recv(CLIENT, Tag(0), &mut ball)?;
            ep.send(CLIENT, Tag(0), &answer(ball[0]))?;
        }
    }
    Ok(())
}

async fn ping_pong(ep: AsyncEndpoint) -> Result<()> {
    if ep.rank() == CLIENT {
        ask(ep, Tag(0), TRIPS).await
    } else {
        serve(ep, Tag(0).into(), TRIPS).await
    }
}

async fn over_nearwire(ep: AsyncEndpoint) -> Result<()> {
    if ep.rank() == SERVER {
        return serve(ep, Tags::ANY, TASKS * CALLS).await;
    }
    all((0..TASKS).map(|task| ask(ep.clone(), Tag(task), CALLS))).await
}

async fn ask(ep: AsyncEndpoint, tag: Tag, calls: u64) -> Result<()> {
    let mut buffer = vec![0];
    for nth in 0..calls {
        buffer[0] = tag.0 + nth;
        buffer = ep.send(SERVER, tag, buffer).await?;
        buffer = ep.recv(SERVER, tag, buffer).await?.0;
        ensure!(buffer == [answer(tag.0 + nth)]);
    }
    Ok(())
}

async fn serve(ep: AsyncEndpoint, tags: Tags, calls: u64) -> Result<()> {
    let mut buffer = vec![0];
    for _ in 0..calls {
        let (mut question, status) = ep.recv(CLIENT, tags, buffer).await?;
        question[0] = answer(question[0]);
        buffer = ep.send(CLIENT, status.tag, question).await?;
    }
    Ok(())
}

/// Each task has a connection, which a task of the server's serves.
async fn over_own_sockets(me: Rank, sockets: Vec<UnixStream>) -> Result<()> {
    all(sockets.into_iter().map(|mut socket| async move {
        for nth in 0..CALLS {
            if me == CLIENT {
                socket.write_u64(nth).await?;
                ensure!(socket.read_u64().await? == answer(nth));
            } else {
                let question = socket.read_u64().await?;
                socket.write_u64(answer(question)).await?;
            }
        }
        Ok(())
    }))
    .await
}

/// All tasks share a connection, and each side writes only when it has nothing more to add.
async fn over_one_socket(me: Rank, socket: UnixStream) -> Result<()> {
    let (input, output) = socket.into_split();
    let (mut input, mut output) = (BufReader::new(input), BufWriter::new(output));
    if me == SERVER {
        for _ in 0..TASKS * CALLS {
            output.write_u64(input.read_u64().await?).await?;
            output.write_u64(answer(input.read_u64().await?)).await?;
            if input.buffer().is_empty() {
                output.flush().await?;
            }
        }
        output.into_inner().forget();
        return Ok(());
    }
    let waiting: Arc<Mutex<Vec<Option<oneshot::Sender<u64>>>>> =
        Arc::new(Mutex::new((0..TASKS).map(|_| None).collect()));
    let (questions, mut asked) = mpsc::unbounded_channel();
    let callers = all((0..TASKS).map(|task| {
        let (questions, waiting) = (questions.clone(), waiting.clone());
        async move {
            for nth in 0..CALLS {
                let (sender, answered) = oneshot::channel();
                waiting.lock().unwrap()[task as usize] = Some(sender);
                questions.send((task, nth))?;
                ensure!(answered.await? == answer(nth));
            }
            Ok(())
        }
    }));
    let writer = async {
        for _ in 0..TASKS * CALLS {
            let (task, question) = asked.recv().await.expect("a sender is left");
            output.write_u64(task).await?;
            output.write_u64(question).await?;
            if asked.is_empty() {
                output.flush().await?;
            }
        }
        Ok(())
    };
    let reader = async {
        for _ in 0..TASKS * CALLS {
            let (task, answer) = (input.read_u64().await?, input.read_u64().await?);
            let caller = waiting.lock().unwrap()[task as usize].take();
            ensure!(caller.is_some_and(|caller| caller.send(answer).is_ok()));
        }
        Ok(())
    };
    tokio::try_join!(callers, writer, reader)?;
    output.into_inner().forget();
    Ok(())
}

async fn all(
    tasks: impl Iterator<Item: Future<Output = Result<()>> + Send + 'static>,
) -> Result<()> {
    tasks.collect::<JoinSet<_>>().join_all().await.into_iter().collect()
}

fn stream(socket: &net::UnixStream) -> Result<UnixStream> {
    socket.set_nonblocking(true)?;
    Ok(UnixStream::from_std(socket.try_clone()?)?)
}

/// Opens `count` connections between the ranks.
fn connect(ep: &mut Endpoint, count: u64) -> Result<Vec<net::UnixStream>> {
    let mut id = [std::process::id()];
    ep.broadcast(&ep.world(), SERVER, &mut id)?;
    let address = SocketAddr::from_abstract_name(format!("nearwire-bench-{}", id[0]))?;
    let listener =
        (ep.rank() == SERVER).then(|| net::UnixListener::bind_addr(&address)).transpose()?;
    ep.barrier(&ep.world())?;
    let open = |_| match &listener {
        Some(listener) => Ok(listener.accept()?.0),
        None => Ok(net::UnixStream::connect_addr(&address)?),
    };
    (0..count).map(open).collect()
}

/// Another endpoint between the same two ranks, which meet through `socket`.
fn second_endpoint(me: Rank, mut socket: net::UnixStream) -> Result<Endpoint> {
    let allgather = move |mine: &[u8]| {
        Write::write_all(&mut socket, &[&mine.len().to_ne_bytes(), mine].concat())?;
        let mut len = [0; size_of::<usize>()];
        socket.read_exact(&mut len)?;
        let mut all = vec![vec![0; usize::from_ne_bytes(len)]];
        socket.read_exact(&mut all[0])?;
        all.insert(me.index(), mine.to_vec());
        io::Result::Ok(all)
    };
    Ok(Endpoint::with_bootstrap(Settings::from_env()?, Box::new(Exchange::new(me, 2, allgather)?))?)
}
