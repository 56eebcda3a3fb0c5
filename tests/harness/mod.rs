//! Runs a test as a job of real processes.
//!
//! The test starts `nearwire run` on its own executable, so each rank runs the same test again, and
//! takes its part where the test would have started the job. So whatever comes before that job
//! happens in every rank too, and a test of several jobs tells their ranks apart by a variable.

pub mod cue;
pub mod job;
pub mod payload;
pub mod prelude;
#[path = "../../cli/tests/command/process.rs"]
pub mod process;
pub mod usage;

/// Makes a test of a scenario for each layout named.
macro_rules! tests_of {
    ($attributes:tt $scenario:ident $($test:ident: $layout:ident),*) => {
        mod $scenario {
            $($crate::harness::tests_of!(@one $attributes $scenario $test $layout);)*
        }
    };
    (@one [$(#[$attribute:meta])*] $scenario:ident $test:ident $layout:ident) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            super::$scenario($crate::prelude::Job::new($crate::prelude::Layout::$layout));
        }
    };
}

/// Runs a scenario over shared memory, and over the fabric.
macro_rules! on_each_transport {
    ($(#[$attribute:meta])* fn $scenario:ident $parameters:tt $body:block) => {
        fn $scenario $parameters $body
        $crate::harness::tests_of!([$(#[$attribute])*] $scenario shm_only: Shm, fabric_only: Fabric);
    };
}

/// Runs a scenario in every [`Layout`].
macro_rules! everywhere {
    ($(#[$attribute:meta])* fn $scenario:ident $parameters:tt $body:block) => {
        fn $scenario $parameters $body
        $crate::harness::tests_of!(
            [$(#[$attribute])*] $scenario
            shm_only: Shm, fabric_only: Fabric, mixed: Mixed,
            shm_rendezvous: ShmRendezvous, fabric_rendezvous: FabricRendezvous
        );
    };
}

pub(crate) use {everywhere, on_each_transport, tests_of};

/// Asserts that an outcome is an error of the given shape, whose text has the given words.
macro_rules! assert_fails {
    ($outcome:expr, $shape:pat $(, $words:expr)?) => {
        match $outcome {
            Err(error) => {
                assert!(matches!(error, $shape), "the wrong error: {error}");
                $(assert!(error.to_string().contains($words), "the wrong words: {error}");)?
            }
            Ok(_) => panic!("it succeeded, and should have been {}", stringify!($shape)),
        }
    };
}
pub(crate) use assert_fails;
