//! A table that prints as Markdown, padded so that it reads in a terminal too.

use std::fmt;

pub struct Table {
    pub header: Vec<String>,
    /// Each starts with its label. An empty cell was not measured.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// Drops each row and column that has nothing beyond the first `labels` columns.
    pub fn pruned(mut self, labels: usize) -> Option<Self> {
        let rows = &mut self.rows;
        rows.retain(|row| row[labels..].iter().any(|cell| !cell.is_empty()));
        for column in (labels..self.header.len()).rev() {
            if rows.iter().all(|row| row[column].is_empty()) {
                self.header.remove(column);
                rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        (!rows.is_empty()).then_some(self)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lines = || [&self.header].into_iter().chain(&self.rows);
        let width = |column: usize| lines().map(|line| line[column].chars().count()).max();
        let widths: Vec<usize> = (0..self.header.len()).filter_map(width).collect();
        for (index, line) in lines().enumerate() {
            write!(f, "| {:1$} |", line[0], widths[0])?;
            for (cell, width) in line.iter().zip(&widths).skip(1) {
                write!(f, " {cell:>width$} |")?;
            }
            if index == 0 {
                write!(f, "\n|{}|", "-".repeat(widths[0] + 2))?;
                for width in &widths[1..] {
                    write!(f, "{}:|", "-".repeat(width + 1))?;
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
