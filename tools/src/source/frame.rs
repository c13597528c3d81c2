// SPDX-License-Identifier: GPL-2.0

//! A stack frame, as the kernel prints it.

/// `symbol+0xOFFSET/0xLENGTH [module]`
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Frame {
    pub symbol: String,
    pub offset: u64,
    /// The distance to the next symbol, which includes any padding.
    pub length: u64,
    /// `None` for the kernel itself.
    pub module: Option<String>,
}

impl Frame {
    pub fn parse(text: &str) -> Option<Self> {
        let (place, module) = match text.split_once(" [") {
            Some((place, module)) => (place, Some(module.strip_suffix(']')?)),
            None => (text, None),
        };
        // The name becomes a part of paths, and may come from a saved file.
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !module.is_none_or(is_name) {
            return None;
        }
        let (symbol, numbers) = place.rsplit_once("+0x")?;
        let (offset, length) = numbers.split_once("/0x")?;
        Some(Self {
            symbol: symbol.to_owned(),
            offset: u64::from_str_radix(offset, 16).ok()?,
            length: u64::from_str_radix(length, 16).ok()?,
            module: module.map(str::to_owned),
        })
    }

    /// Returns the symbol without a suffix that the compiler gave it, such as `.isra.0`.
    pub fn function(&self) -> &str {
        self.symbol.split('.').next().unwrap_or_default()
    }
}

/// Returns the index of the frame that a finding is about: the innermost in any module.
pub fn owner(stack: &[String]) -> usize {
    let in_module = stack.iter().position(|frame| frame.ends_with(']'));
    in_module.unwrap_or(0)
}
