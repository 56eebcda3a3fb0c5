//! `heat` against a serial solver, `sort` against the system's, and the examples that check themselves.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use tempfile::tempdir;

use crate::process::{NEARWIRE, Running, fails, nearwire, output, program};

const LAYOUTS: [&str; 7] =
    ["-n 1", "-n 2", "-n 3", "-n 5", "-n 2 --nodes 2", "-n 3 --nodes 2", "-n 5 --nodes 2"];

/// Cargo does not tell a test where another package's examples are, or keep them fresh for it.
pub fn example(name: &str) -> PathBuf {
    static BUILD: Once = Once::new();
    BUILD.call_once(|| {
        let mut cargo = program(env!("CARGO"), "build --workspace --examples");
        let built = cargo.args((!cfg!(debug_assertions)).then_some("--release")).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    });
    Path::new(NEARWIRE).with_file_name("examples").join(name)
}

fn job(layout: &str, name: &str) -> Command {
    let mut job = nearwire(&format!("run {layout} --"));
    job.arg(example(name));
    job
}

/// The plate after `steps`, row by row.
fn serial_heat(size: usize, steps: usize) -> Vec<f64> {
    let start = |at: usize| {
        let (x, y) = ((at % size) as f64 / size as f64, (at / size) as f64 / size as f64);
        let discs = [(0.3, 0.3, 0.2), (0.7, 0.55, 0.13), (0.35, 0.8, 0.09)];
        if discs.iter().any(|(cx, cy, r)| (x - cx).hypot(y - cy) < *r) { 100.0 } else { 20.0 }
    };
    let step = |plate: Vec<f64>, _| {
        let cell = |x, y| if x < size && y < size { plate[y * size + x] } else { 20.0 };
        let mean = |(x, y): (usize, usize)| {
            let (up, left) = (y.wrapping_sub(1), x.wrapping_sub(1));
            (cell(x, up) + cell(x, y + 1) + cell(left, y) + cell(x + 1, y)) / 4.0
        };
        (0..size * size).map(|at| (at % size, at / size)).map(mean).collect()
    };
    (0..steps).fold((0..size * size).map(start).collect(), step)
}

/// Runs `heat`, which is the end of `job`, and compares its checksum with the serial solver's.
pub fn assert_heat_is_right(job: &mut Command, size: usize, steps: usize) {
    let cells = serial_heat(size, steps).into_iter().zip((1..).step_by(2));
    let sum = cells.map(|(cell, odd)| cell.to_bits().wrapping_mul(odd)).fold(0, u64::wrapping_add);
    let stdout = output(job.args([format!("--size={size}"), format!("--steps={steps}")]));
    assert_eq!(stdout.lines().last(), Some(&*format!("checksum {sum:016x}")), "{job:?}");
}

#[test]
fn heat_agrees_with_a_serial_solver_on_one_node_and_two() {
    for layout in LAYOUTS {
        assert_heat_is_right(&mut job(layout, "heat"), 67, 120);
    }
}

#[test]
fn heat_works_down_to_one_row_a_rank_and_refuses_less() {
    assert_heat_is_right(&mut job("-n 5", "heat"), 7, 9);
    fails(job("-n 5", "heat").arg("--size=4"), 1, "need a --size of at least 5");
}

#[test]
fn heat_draws_the_whole_plate() {
    let place = tempdir().unwrap();
    let path = place.path().join("plate.png");
    assert_heat_is_right(job("-n 3", "heat").arg("--png").arg(&path), 40, 10);
    let file = std::io::BufReader::new(File::open(path).unwrap());
    let mut pixels = vec![0; 40 * 40 * 3];
    png::Decoder::new(file).read_info().unwrap().next_frame(&mut pixels).unwrap();
    for (pixel, cell) in pixels.chunks(3).zip(serial_heat(40, 10)) {
        let brightness = pixel.iter().map(|&channel| f64::from(channel)).sum::<f64>() / 765.0;
        assert!((20.0 + 80.0 * brightness - cell).abs() < 0.2, "{pixel:?} for {cell}");
    }
}

#[test]
fn cg_finds_the_known_solution_in_the_same_number_of_iterations_on_any_ranks() {
    for layout in ["-n 1", "-n 3", "-n 8", "-n 4 --nodes 2"] {
        let stdout = output(job(layout, "cg").arg("--size=11"));
        assert!(stdout.contains(": 27 iterations") && stdout.contains("largest error"), "{stdout}");
    }
    fails(job("-n 5", "cg").arg("--size=4"), 1, "cells are too few");
}

#[test]
fn bfs_reaches_the_same_vertices_on_any_ranks() {
    let reached = ["-n 1", "-n 3", "-n 5 --nodes 2"].map(|layout| {
        let stdout = output(job(layout, "bfs").args(["--scale=9", "--searches=3"]));
        stdout.lines().last().unwrap().split(' ').find_map(|word| word.parse::<u32>().ok())
    });
    assert!(reached[0] > Some(3 * 256) && reached == [reached[0]; 3], "{reached:?}");
}

fn assert_sorts(input: &Path, layouts: &[&str]) {
    let place = tempdir().unwrap();
    let [ours, theirs] = ["ours", "theirs"].map(|name| place.path().join(name));
    output(program("sort", "-o").arg(&theirs).arg(input).env("LC_ALL", "C"));
    for layout in layouts {
        fs::write(&ours, "left over from an earlier run").unwrap();
        output(job(layout, "sort").arg(input).arg(&ours));
        output(program("cmp", "").arg(&ours).arg(&theirs));
    }
}

/// Short lines of bytes on both sides of the newline, and long ones that start alike.
fn awkward_lines() -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut text = Vec::new();
    for _ in 0..5000 {
        text.extend(vec![b'a'; [0, 0, 0, 300][random.usize(..4)]]);
        text.extend((0..random.usize(..6)).map(|_| b"\0\t\ra\xff"[random.usize(..5)]));
        text.push(b'\n');
    }
    text
}

#[test]
fn sort_agrees_with_the_systems_on_awkward_files() {
    let place = tempdir().unwrap();
    let input = place.path().join("input");
    let (equal, one_long) = (b"same\n".repeat(3000), [&[b'x'; 200_000][..], b"\na\n"].concat());
    for text in [&b""[..], b"\n", b"b\na\n", b"c\nb\nd\na", &equal, &one_long, &awkward_lines()] {
        fs::write(&input, text).unwrap();
        assert_sorts(&input, &["-n 1", "-n 3", "-n 5 --nodes 2"]);
    }
}

#[test]
fn sort_can_overwrite_its_input() {
    let place = tempdir().unwrap();
    let file = place.path().join("file");
    fs::write(&file, "d\nc\nb\na\n").unwrap();
    output(job("-n 3", "sort").args([&file, &file]));
    assert_eq!(fs::read_to_string(file).unwrap(), "a\nb\nc\nd\n");
}

#[test]
fn sort_names_a_file_that_it_cannot_use() {
    fails(job("-n 2", "sort").args(["/no/input", "/no/output"]), 1, "cannot read /no/input");
    fails(job("-n 2", "sort").args(["/dev/null", "/no/output"]), 1, "not a regular file");
    fails(job("-n 2", "sort").args(["Cargo.toml", "/no/output"]), 1, "cannot write /no/output");
}

#[test]
#[ignore = "takes a while"]
fn sort_agrees_with_the_systems_on_100_mb_of_real_files() {
    let place = tempdir().unwrap();
    let input = place.path().join("input");
    // The system's headers, licences and manuals, then the compiler's own libraries.
    let gather = r#"find /usr/include /usr/share/doc "$(rustc --print sysroot)/lib" -type f \
        -exec cat {} + | head -c 105000000 > "$0""#;
    Running::start(program("sh", "-c").arg(gather).arg(&input)).finish();
    assert_eq!(input.metadata().unwrap().len(), 105_000_000);
    assert_sorts(&input, &["-n 4 --nodes 2"]);
}
