//! Prints the measurements.

use bytesize::ByteSize;
use serde_json::json;

use crate::calls::product::Form;
use crate::cases::{Case, Operation};
use crate::machine::Measurement;
use crate::model;

pub struct Row {
    pub case: Case,
    pub measured: Measurement,
    pub missed: Vec<String>,
}

impl Row {
    /// The busiest link's bytes and the phased bytes, each over the bound. A barrier has no data, and gives zeros.
    fn ratios(&self) -> [f64; 2] {
        let bound = self.case.bound();
        let over_bound = |bytes| if bound == 0.0 { 0.0 } else { bytes as f64 / bound };
        [self.measured.link_bytes, self.measured.phased_link_bytes].map(over_bound)
    }

    fn is_product(&self) -> bool {
        matches!(self.case.operation, Operation::Product(..))
    }

    fn microseconds(&self) -> f64 {
        let is_fused =
            matches!(self.case.operation, Operation::Product(_, form, _) if form != Form::Separate);
        model::microseconds(&self.measured, is_fused)
    }
}

pub fn print_json(rows: &[Row]) {
    for row @ Row { case, measured, missed } in rows {
        let [busiest, phased] = row.ratios();
        let object = json!({
            "op": case.name(),
            "variant": case.variant(),
            "gpus": case.gpus,
            "bytes": case.bytes(),
            "link_bytes": measured.link_bytes,
            "bound_bytes": case.bound(),
            "link_bytes_over_bound": busiest,
            "phased_bytes_over_bound": phased,
            "system_fences": measured.depth.system_fences,
            "crossings": measured.depth.crossings,
            "launches": measured.depth.launches,
            "blocks": measured.max_blocks,
            "stalling_share": row.is_product().then(|| measured.stalling_share()),
            "crossings_before_product": measured.crossings_before_product,
            "model_us": row.microseconds(),
            "wrong": measured.wrong,
            "missed": missed,
        });
        println!("{object}");
    }
}

pub fn print_tables(rows: &[Row]) {
    println!("Counted on virtual GPUs that hang on one switch. No time here is measured.");
    println!("The model takes {}.", model::describe());
    for table in rows.chunk_by(|a, b| a.is_product() == b.is_product()) {
        let last = if table[0].is_product() { "Stalling | Crossings before a product" } else { "Blocks" };
        let header = format!(
            "| Operation | Size | Variant | GPUs | Busiest link | Bound | Ratio | Phased ratio | Fences | Crossings \
             | {last} | Model, µs | Wrong | Targets |"
        );
        println!("\n{header}\n{}|", "|---".repeat(header.matches('|').count() - 1));
        table.iter().for_each(print_row);
    }
}

fn print_row(row @ Row { case, measured, missed }: &Row) {
    let [size, link, bound] = [case.bytes() as u64, measured.link_bytes, case.bound() as u64].map(ByteSize);
    let ([busiest, phased], depth) = (row.ratios(), measured.depth);
    let last = match measured.crossings_before_product {
        Some(crossings) => format!("{:3.0}% | {crossings:2}", 100.0 * measured.stalling_share()),
        None if row.is_product() => "|".into(),
        None => format!("{:2}", measured.max_blocks),
    };
    println!(
        "| {:21} | {size:>9} | {:9} | {} | {link:>9} | {bound:>9} | {busiest:5.2} | {phased:5.2} | {:3} | {:3} | {last} \
         | {:6.1} | {} | {} |",
        case.name(),
        case.variant(),
        case.gpus,
        depth.system_fences,
        depth.crossings,
        row.microseconds(),
        measured.wrong,
        if missed.is_empty() { "met" } else { "MISSED" },
    );
}
