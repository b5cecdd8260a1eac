//! The output of `sacct`, as people save it. `profile --import` and `survey` both read it here.

mod column;
mod layout;
pub mod number;
mod table;
pub mod value;

pub use column::Column;
pub use table::{Line, Row, Table};
