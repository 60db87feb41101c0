//! Each reader, on small files as their writers and spreadsheets leave them.

mod native;
