"""The freeze-thaw search: it trains whichever trial a model of the learning curves favours."""
