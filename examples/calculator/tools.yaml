tools:
  - function: calculator.py:calculator
    timeout_s: 5
