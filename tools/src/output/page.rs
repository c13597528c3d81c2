// SPDX-License-Identifier: GPL-2.0

//! Lines of text, escaped, indented and fitted to the terminal.

use super::escaped;
use console::{measure_text_width, truncate_str, Style, Term};

/// Longer text is cut short, except with `--verbose`.
const MAX_TEXT: usize = 1000;
/// A terminal counts as having at least this many columns.
const MIN_COLUMNS: usize = 40;

/// How much to print, and how.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    /// The terminal's width. Without one, lines are not wrapped, so that `grep` finds them.
    pub columns: Option<usize>,
    pub has_color: bool,
    pub is_verbose: bool,
}

impl Layout {
    pub fn of_stdout(is_verbose: bool) -> Self {
        let terminal = Term::stdout();
        let columns = usize::from(terminal.size().1).max(MIN_COLUMNS);
        Self {
            columns: terminal.is_term().then_some(columns),
            has_color: console::colors_enabled(),
            is_verbose,
        }
    }
}

/// The text so far. Every method escapes what it is given.
pub struct Page {
    pub layout: Layout,
    text: String,
}

impl Page {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            text: String::new(),
        }
    }

    pub fn into_text(self) -> String {
        self.text
    }

    /// Tells whether `text` needs no wrapping at `depth`.
    pub fn fits(&self, depth: usize, text: &str) -> bool {
        measure_text_width(&escaped(text)) <= self.room(depth)
    }

    fn room(&self, depth: usize) -> usize {
        let columns = self.layout.columns.unwrap_or(usize::MAX);
        columns.saturating_sub(2 * depth).max(MIN_COLUMNS / 2)
    }

    /// Adds an empty line, unless there is one already or nothing to part from.
    pub fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// Adds a paragraph.
    pub fn line(&mut self, depth: usize, text: &str) {
        self.styled(depth, text, &Style::new());
    }

    /// Adds a paragraph in `style`, if there is colour.
    pub fn styled(&mut self, depth: usize, text: &str, style: &Style) {
        let mut text = escaped(text);
        let end = text.char_indices().nth(MAX_TEXT);
        if let Some((end, _)) = end.filter(|_| !self.layout.is_verbose) {
            text.replace_range(end.., "... (--verbose has the rest)");
        }
        // What is wrapped is indented further, so that it cannot pass for a line of its own.
        let own_indent = text.len() - text.trim_start_matches(' ').len();
        let hanging = " ".repeat(own_indent.min(MIN_COLUMNS / 2) + 2);
        let options = textwrap::Options::new(self.room(depth))
            .subsequent_indent(&hanging)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        let style = style.clone().force_styling(self.layout.has_color);
        for line in textwrap::wrap(&text, options) {
            self.push(depth, &style.apply_to(line).to_string());
        }
    }

    /// Adds as much of `text` as fits on one line.
    pub fn clipped(&mut self, depth: usize, text: &str) {
        if self.layout.is_verbose || self.layout.columns.is_none() {
            self.line(depth, text);
        } else {
            self.push(
                depth,
                &truncate_str(&escaped(text), self.room(depth), "..."),
            );
        }
    }

    /// Adds `label` and a command that can be pasted into a shell, even if it is wrapped.
    pub fn command(&mut self, depth: usize, label: &str, words: &[&str]) {
        if words.join(" ").len() > MAX_TEXT {
            return self.line(depth, &format!("{label} (too long; --json has it)"));
        }
        let mut line = label.to_owned();
        for word in words.iter().copied().map(quoted) {
            if !self.fits(depth, &format!("{line} {word} \\")) {
                self.push(depth, &escaped(&format!("{line} \\")));
                line = " ".into();
            }
            line = format!("{line} {word}");
        }
        self.push(depth, &escaped(&line));
    }

    fn push(&mut self, depth: usize, line: &str) {
        let line = format!("{:indent$}{line}", "", indent = 2 * depth);
        self.text.push_str(line.trim_end());
        self.text.push('\n');
    }
}

/// Quotes `word` for a shell, if it needs that.
fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "=-_.,:/".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
