//! Spares the kernel a question that it keeps answering with yes.

/// One yes in a row out of so many earns one that is taken for granted.
const YESES_PER_GUESS: u16 = 4;

/// A change of the answer goes unnoticed for no more guesses than this.
const GUESSES_MAX: u16 = 128;

#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub struct Hunch {
    /// How many of the latest answers were yes, guesses included.
    streak: u16,
    /// How many guesses are left before the next question.
    guesses: u16,
}

impl Hunch {
    pub fn from_bits(bits: u32) -> Self {
        Self { streak: (bits >> 16) as u16, guesses: bits as u16 }
    }

    pub fn bits(self) -> u32 {
        u32::from(self.streak) << 16 | u32::from(self.guesses)
    }

    /// What is left after a guess of yes, unless it is time to ask.
    pub fn after_guess(self) -> Option<Self> {
        Some(Self { streak: self.streak.saturating_add(1), guesses: self.guesses.checked_sub(1)? })
    }

    pub fn after_answer(self, is_yes: bool) -> Self {
        let streak = if is_yes { self.streak.saturating_add(1) } else { 0 };
        Self { streak, guesses: (streak / YESES_PER_GUESS).min(GUESSES_MAX) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn questions(hunch: &mut Hunch, answers: impl Iterator<Item = bool>) -> usize {
        let asks = |&is_yes: &bool| {
            let guess = Hunch::from_bits(hunch.bits()).after_guess();
            *hunch = guess.unwrap_or(hunch.after_answer(is_yes));
            guess.is_none()
        };
        answers.filter(asks).count()
    }

    #[test]
    fn questions_grow_rare_until_an_answer_is_no() {
        let mut hunch = Hunch::default();
        assert_eq!(questions(&mut hunch, (0..1000).map(|turn| turn % 3 > 0)), 1000);
        assert!(questions(&mut hunch, (0..100_000).map(|_| true)) < 1000);
        assert!(questions(&mut hunch, (0..1000).map(|_| false)) >= 1000 - 128);
    }
}
