//! The assignment problem, by the Hungarian method with shortest augmenting paths.

/// The pairs of a row and a column, each used at most once, whose gains have the greatest sum.
/// Gains are finite and not negative, and a pair with none is left out.
pub(super) fn best_pairs(
    rows: usize,
    columns: usize,
    gain: impl Fn(usize, usize) -> f64,
) -> Vec<(usize, usize)> {
    let mut pairs = if rows <= columns {
        cheapest(rows, columns, |row, column| -gain(row, column))
    } else {
        let turned = cheapest(columns, rows, |column, row| -gain(row, column));
        turned.into_iter().map(|(column, row)| (row, column)).collect()
    };
    pairs.retain(|&(row, column)| gain(row, column) > 0.0);
    pairs
}

/// Assigns every row a column, at the least total cost. There are at least as many columns as rows.
fn cheapest(rows: usize, columns: usize, cost: impl Fn(usize, usize) -> f64) -> Vec<(usize, usize)> {
    let (mut row_price, mut column_price) = (vec![0.0; rows], vec![0.0; columns]);
    let mut owner: Vec<Option<usize>> = vec![None; columns];
    for new_row in 0..rows {
        // For each column: the cheapest way to it, the column before it on that way, and whether it is taken.
        let (mut slack, mut before) = (vec![f64::INFINITY; columns], vec![None; columns]);
        let (mut is_reached, mut last) = (vec![false; columns], None);
        let mut next_row = Some(new_row);
        while let Some(row) = next_row {
            let (mut nearest, mut best) = (0, (f64::INFINITY, true));
            for column in (0..columns).filter(|&column| !is_reached[column]) {
                let reduced = cost(row, column) - row_price[row] - column_price[column];
                if reduced < slack[column] {
                    (slack[column], before[column]) = (reduced, last);
                }
                // Most gains are zero. A free column wins those ties, which ends the search at once.
                if (slack[column], owner[column].is_some()) < best {
                    (nearest, best) = (column, (slack[column], owner[column].is_some()));
                }
            }
            row_price[new_row] += best.0;
            for column in 0..columns {
                match owner[column].filter(|_| is_reached[column]) {
                    Some(row) => {
                        row_price[row] += best.0;
                        column_price[column] -= best.0;
                    }
                    None => slack[column] -= best.0,
                }
            }
            (is_reached[nearest], last, next_row) = (true, Some(nearest), owner[nearest]);
        }
        while let Some(column) = last {
            last = before[column];
            owner[column] = last.map_or(Some(new_row), |earlier| owner[earlier]);
        }
    }
    owner.into_iter().enumerate().filter_map(|(column, row)| Some((row?, column))).collect()
}
