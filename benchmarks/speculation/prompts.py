"""Chat prompts, written for this benchmark. Random token ids would flatter speculation."""

CODE = '''def parse_duration(text):
    """Turn a string such as '1h30m' into a number of seconds."""
    units = {"h": 3600, "m": 60, "s": 1}
    total = 0
    digits = ""
    for char in text.strip().lower():
        if char.isdigit():
            digits += char
        elif char in units and digits:
            total += int(digits) * units[char]
            digits = ""
        else:
            raise ValueError(f"unexpected character {char!r} in {text!r}")
    if digits:
        raise ValueError(f"missing unit at the end of {text!r}")
    return total'''
NOTICE = (
    "The libary will be closed on Monday and Tuesday while the heating system is replaced. Books "
    "that are due on those days may be returnd on Wednesday without a fine. The reading room on "
    "the second floor will stay shut until the end of the month, becuase its windows are being "
    "repainted. Members who have reserved a desk there can use the study area next to the main "
    "entrance insted. We are sorry for the disruption, and we thank you for your patience."
)
TERMS = (
    "1. Orders are packed within two working days and sent by tracked post.\n"
    "2. You may return any unused item within thirty days of delivery, provided that it is in its "
    "original packaging and that you include the receipt. We refund the price and the standard "
    "postage within a week of receiving it, to the card that you paid with. Items that were made "
    "to order cannot be returned unless they are faulty.\n"
    "3. Prices include tax, and may change without notice."
)
CONFIG = """server:
  host: 0.0.0.0
  port: 8080
  workers: 4
database:
  url: postgres://app@db.internal:5432/orders
  pool_size: 20
  timeout_seconds: 30
logging:
  level: info
  format: json
  file: /var/log/orders/app.log
cache:
  enabled: true
  ttl_seconds: 600"""

EDITS = [
    f"Rename the variable total to seconds. Reply with only the code.\n\n```python\n{CODE}\n```",
    f"Correct the spelling mistakes, and change nothing else.\n\n{NOTICE}",
    f"{TERMS}\n\nQuote the whole clause about returns, word for word.",
    f"Change the port to 9090 and the log level to debug. Show the whole file.\n\n{CONFIG}",
]
CHATS = [
    "Why is the sky blue during the day but red at sunset?",
    "I am visiting Lisbon for two days. What should I see?",
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "How do I write a Python function that checks whether a number is prime?",
    "What should I think about before adopting a dog?",
    "Explain the difference between inflation and interest rates to a teenager.",
    "Give me a simple recipe for vegetable soup.",
    "Write an email asking my manager for a week off in March.",
    "What caused the fall of the Western Roman Empire?",
    "How can I get better at running long distances?",
    "What is the difference between a process and a thread?",
    "Suggest some ways to make a small flat feel larger.",
    "How do vaccines train the immune system?",
    "What are the arguments for and against a four-day working week?",
    "Describe how a jazz band improvises together.",
    "How should I prepare for my first job interview?",
]
