//! The parts that the dashboard and the HTML report share. Their markup is in `templates/`.

pub mod format;

mod findings;
mod lists;
mod shapes;
mod summary;

pub use findings::{FindingList, ListStyle, sender_of};
pub use lists::{Bar, BarList};
pub use shapes::{ShapeTable, ShapeTableRow};
pub use summary::Summary;

pub const STYLE: &str = concat!(
    include_str!("../../../templates/style/base.css"),
    include_str!("../../../templates/style/findings.css"),
    include_str!("../../../templates/style/traffic.css"),
    include_str!("../../../templates/style/screens.css")
);
pub const LOGO: &str = include_str!("../../../templates/logo.svg");
