//! Rings between real processes. A child is this program again, running the test that started it.

mod chaos;
mod child;
mod death;
mod example;
mod names;
mod restarts;
mod surroundings;
